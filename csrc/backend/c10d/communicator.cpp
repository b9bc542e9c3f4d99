#include "backend/c10d/communicator.h"

#include "backend/backend.h"
#include "base/timing.h"

namespace dist_c10d {
namespace {

/// A c10d process group that hands CPU and CUDA tensors alike to `backend`.
c10::intrusive_ptr<c10d::ProcessGroup> wrap_backend(
    const c10::intrusive_ptr<c10d::Backend>& backend) {
  auto group =
      c10::make_intrusive<c10d::ProcessGroup>(nullptr, backend->getRank(), backend->getSize());
  group->setDefaultBackend(c10d::ProcessGroup::CUSTOM);
  // setBackend binds the backend to the group's device, or unbinds it.
  group->setBoundDeviceId(backend->getBoundDeviceId());
  for (const auto device : {at::kCPU, at::kCUDA}) {
    group->setBackend(device, c10d::ProcessGroup::CUSTOM, backend);
  }
  return group;
}

}  // namespace

Communicator::Communicator(TorchGroup target, NcclControls controls)
    : target_(std::move(target)),
      group_(target_.backend ? wrap_backend(target_.backend) : target_.group),
      controls_(std::move(controls)) {}

c10d::ProcessGroup& Communicator::live_group() const {
  if (has_ended_) throw Aborted("the backend was shut down");
  return *group_;
}

void Communicator::check() {
  const MutexLock lock(asking_);
  if (has_ended_) return;
  // NCCL names no member. If one was lost, the group finds that out for itself.
  if (const std::string error = controls_.error(); !error.empty())
    throw GpuBackend::Fault(ErrorKind::Aborted, error);
}

void Communicator::mark_ended() {
  const MutexLock lock(asking_);
  has_ended_ = true;
}

void Communicator::abort() {
  mark_ended();
  // NCCL's abort frees the communicator, so no thread may be blocked inside it. Revoking is kept
  // for that case: unlike an abort, it would let a later replay of a graph wait for ever.
  if (!launching_.try_lock_for(timing::kTimeToLaunch)) {
    if (controls_.revoke) controls_.revoke();
    launching_.lock();
  }
  launching_.unlock();
  group_->abort();
}

void Communicator::shutdown() {
  mark_ended();
  target_.shutdown();
}

}  // namespace dist_c10d
