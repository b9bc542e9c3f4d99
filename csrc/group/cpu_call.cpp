#include "group/cpu_call.h"

#include "group/group.h"

namespace dist_c10d {

bool CpuCall::finish(std::optional<Cause> error, int source_rank) {
  const std::lock_guard lock(mutex_);
  error_ = std::move(error);
  source_rank_ = source_rank;
  is_finished_.store(true, std::memory_order_release);
  return has_future_;
}

PendingCall::Future CpuCall::future() {
  check_not_forked();
  std::unique_lock lock(mutex_);
  if (has_future_) return future_;
  future_ = new_future();
  has_future_ = true;
  const bool is_finished = is_finished_;
  lock.unlock();
  if (is_finished) {
    complete_future();
  } else if (const auto group = group_.lock()) {
    group->progress().hurry();
  }
  return future_;
}

bool CpuCall::is_completed() {
  check_not_forked();
  if (const auto group = is_finished_ ? nullptr : group_.lock()) group->progress().poll();
  return is_finished_;
}

bool CpuCall::ends_within(Duration limit) {
  check_not_forked();
  if (const auto group = is_finished_ ? nullptr : group_.lock()) {
    group->progress().wait_until([&] { return is_finished_.load(); }, Clock::now() + limit);
  }
  return is_finished_;
}

void CpuCall::wait(Duration timeout) {
  check_not_forked();
  // An alarm fails the group, which ends the call. Waiting for that is what ensures that nothing
  // writes to the tensors after the error.
  const auto alarm = alarm_for(timeout);
  // A group outlives its requests.
  if (const auto group = is_finished_ ? nullptr : group_.lock()) {
    group->progress().wait([&] { return is_finished_.load(std::memory_order_acquire); });
  }
  if (error_) park_if_exiting();
  // So that the future is never behind its work. It completes before its callbacks run.
  if (has_future_ && !is_exiting()) future_->wait();
  if (error_) raise(*error_);
}

}  // namespace dist_c10d
