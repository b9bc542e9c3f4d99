#include "group/cpu_call.h"

#include "group/group.h"

namespace dist_c10d {

void CpuCall::finish(std::optional<Cause> error, int source_rank, Request::Epilogue epilogue) {
  std::unique_lock lock(mutex_);
  error_ = std::move(error);
  source_rank_ = source_rank;
  epilogue_.store(epilogue, std::memory_order_relaxed);
  is_finished_.store(true, std::memory_order_release);
  const bool has_future = has_future_;
  lock.unlock();
  // Not on this thread: it may be the one that a callback's own calls would need.
  if (has_future && !is_exiting()) complete_future_in_turn();
}

void CpuCall::run_epilogue() {
  if (epilogue_.load(std::memory_order_relaxed) == nullptr) [[likely]]
    return;
  if (const auto epilogue = epilogue_.exchange(nullptr)) epilogue(call().name, results());
}

void CpuCall::complete_future() {
  run_epilogue();
  settle(*future_, error_);
}

void CpuCall::complete_future_in_turn() {
  callbacks_->add(call().number, [self = shared_from_this()] { self->complete_future(); });
}

PendingCall::Future CpuCall::future() {
  check_not_forked();
  std::unique_lock lock(mutex_);
  if (has_future_) return future_;
  future_ = new_future();
  has_future_ = true;
  const bool is_finished = is_finished_;
  if (!is_finished && call().number != 0) callbacks_->expect(call().number);
  lock.unlock();
  if (is_finished) {
    // The future of a work that has been waited for is never behind it.
    callbacks_->lets_through(call().number, was_awaited_) ? complete_future()
                                                          : complete_future_in_turn();
  } else if (const auto group = group_.lock()) {
    group->progress().hurry();
  }
  return future_;
}

bool CpuCall::is_completed() {
  check_not_forked();
  if (const auto group = is_finished_ ? nullptr : group_.lock()) group->progress().poll();
  if (!is_finished_) return false;
  run_epilogue();
  return true;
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
  was_awaited_.store(true, std::memory_order_relaxed);
  run_epilogue();
  // So that the future is never behind its work. It completes before its callbacks run.
  if (has_future_ && !is_exiting()) future_->wait();
  if (error_) raise(*error_);
}

}  // namespace dist_c10d
