#include "backend/c10d/communicator.h"

#include "base/timing.h"

namespace dist_c10d {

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

Communicator::Communicator(TorchGroup target)
    : target_(std::move(target)),
      group_(target_.backend ? wrap_backend(target_.backend) : target_.group) {}

c10d::ProcessGroup& Communicator::live_group() const {
  if (has_ended_) throw Aborted("the backend was shut down");
  return *group_;
}

bool Communicator::reports_error() {
  return !has_ended_ && target_.backend->getError() != c10d::ErrorType::SUCCESS;
}

void Communicator::abort() {
  has_ended_ = true;
  // NCCL frees the communicator, so a launch should not be in the middle of using it.
  if (launching_.try_lock_for(timing::kTimeToLaunch)) launching_.unlock();
  group_->abort();
}

void Communicator::shutdown() {
  has_ended_ = true;
  target_.shutdown();
}

}  // namespace dist_c10d
