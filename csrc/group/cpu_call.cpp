#include "group/cpu_call.h"

#include <ATen/core/jit_type.h>

#include <utility>

#include "dist_c10d/embedding.h"

namespace dist_c10d {

void CpuCall::finish(std::optional<Cause> error, int source_rank) {
  const std::lock_guard lock(mutex_);
  error_ = std::move(error);
  source_rank_ = source_rank;
  is_finished_ = true;
  finished_.notify_all();
}

void CpuCall::complete_future() {
  std::unique_lock lock(mutex_);
  if (!std::exchange(future_is_owed_, false)) return;
  lock.unlock();
  settle(*future_, error_);
}

bool CpuCall::owes_future() {
  const std::lock_guard lock(mutex_);
  return future_is_owed_;
}

PendingCall::Future CpuCall::future() {
  check_not_forked();
  std::unique_lock lock(mutex_);
  if (future_) return future_;
  // One that knows of a device orders its users after the GPU work of its callbacks.
  std::vector<c10::Device> devices;
  for (const at::Tensor& result : results()) {
    if (result.is_cuda()) devices.push_back(result.device());
  }
  future_ = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), devices);
  future_is_owed_ = true;
  const bool is_finished = is_finished_;
  lock.unlock();
  if (is_finished) complete_future();
  return future_;
}

bool CpuCall::is_completed() {
  check_not_forked();
  const std::lock_guard lock(mutex_);
  return is_finished_ || (may_never_end_ && setup_.watch->has_failed());
}

void CpuCall::wait(Duration timeout) {
  check_not_forked();
  try {
    wait_until_finished(timeout);
    if (error_) raise(*error_);
  } catch (const embedding::Interrupt&) {
    setup_.watch->fail(interruption_of(*setup_.watch));
    while (!may_never_end_ && !wait_a_slice()) {
    }
    throw;
  }
}

bool CpuCall::wait_a_slice() {
  std::unique_lock lock(mutex_);
  return finished_.wait_for(lock, kWaitSlice, [&] { return is_finished_; });
}

void CpuCall::wait_until_finished(Duration timeout) {
  std::optional<ScopedAlarm> alarm;
  if (timeout != kDefaultTimeout) {
    alarm.emplace(*setup_.watch, setup_.awaited, resolve_timeout(timeout, {}));
  }
  // An alarm fails the group, which ends the call. Waiting for that is what ensures that nothing
  // writes to the tensors after the error.
  while (!wait_a_slice()) {
    poll_interrupt();
    if (may_never_end_ && setup_.watch->has_failed()) {
      park_if_exiting();
      raise(*setup_.watch->cause());
    }
  }
  // So that the future is never behind its work. It completes before its callbacks run.
  std::unique_lock lock(mutex_);
  const auto future = future_;
  lock.unlock();
  if (future) future->wait();
}

}  // namespace dist_c10d
