#include "dist_c10d/group/pending_call.h"

#include <ATen/core/jit_type.h>
#include <c10/core/StreamGuard.h>

#include <utility>

#include "dist_c10d/base/limits.h"
#include "dist_c10d/base/process.h"
#include "dist_c10d/embedding.h"
#include "dist_c10d/group/streams.h"

namespace dist_c10d {

PendingCall::PendingCall(Setup setup)
    : setup_(std::move(setup)), fork_generation_(fork_generation()) {}

void PendingCall::finish(std::optional<Cause> error, int source_rank) {
  const std::lock_guard lock(mutex_);
  error_ = std::move(error);
  source_rank_ = source_rank;
  is_finished_ = true;
  finished_.notify_all();
}

void PendingCall::finish_at(const c10::Stream& stream, int source_rank) {
  stream_ = stream;
  event_.emplace(stream.device_type()).record(stream);
  finish(std::nullopt, source_rank);
}

void PendingCall::complete_future() {
  std::unique_lock lock(mutex_);
  if (!std::exchange(future_is_owed_, false)) return;
  lock.unlock();
  settle(*future_);
}

bool PendingCall::owes_future() {
  const std::lock_guard lock(mutex_);
  return future_is_owed_;
}

c10::intrusive_ptr<c10::ivalue::Future> PendingCall::future() {
  check_not_forked();
  std::unique_lock lock(mutex_);
  if (future_) return future_;
  std::vector<c10::Device> devices;
  if (stream_) devices.push_back(stream_->device());
  future_ = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), devices);
  future_is_owed_ = true;
  const bool is_finished = is_finished_;
  lock.unlock();
  if (is_finished) complete_future();
  return future_;
}

void PendingCall::settle(c10::ivalue::Future& future) const {
  try {
    if (error_) raise(*error_);
  } catch (const Error&) {
    return future.setError(std::current_exception());
  }
  // A future that knows of a device orders its users after the stream on which it completes.
  const c10::OptionalStreamGuard guard(stream_);
  future.markCompleted(setup_.results);
}

bool PendingCall::is_completed() {
  check_not_forked();
  const std::lock_guard lock(mutex_);
  if (!is_finished_) return setup_.may_never_end && setup_.watch->has_failed();
  return !event_ || event_->query();
}

void PendingCall::wait(Duration timeout) {
  check_not_forked();
  try {
    wait_for_host(timeout);
    if (error_) raise(*error_);
    if (event_) wait_for_device(timeout);
  } catch (const embedding::Interrupt&) {
    setup_.watch->fail(interruption_of(*setup_.watch));
    while (!setup_.may_never_end && !wait_a_slice()) {
    }
    throw;
  }
}

bool PendingCall::wait_a_slice() {
  std::unique_lock lock(mutex_);
  return finished_.wait_for(lock, kWaitSlice, [&] { return is_finished_; });
}

void PendingCall::wait_for_host(Duration timeout) {
  std::optional<ScopedAlarm> alarm;
  if (timeout != kDefaultTimeout) {
    alarm.emplace(*setup_.watch, setup_.awaited, resolve_timeout(timeout, {}));
  }
  // An alarm fails the group, which ends the call. Waiting for that is what ensures that nothing
  // writes to the tensors after the error.
  while (!wait_a_slice()) {
    poll_interrupt();
    if (setup_.may_never_end && setup_.watch->has_failed()) {
      park_if_exiting();
      raise(*setup_.watch->cause());
    }
  }
  // So that the future is never behind its work. It completes before its callbacks run.
  std::unique_lock lock(mutex_);
  const auto future = future_;
  lock.unlock();
  if (future && !stream_) future->wait();
}

void PendingCall::wait_for_device(Duration timeout) {
  if (timeout != kDefaultTimeout && !event_->query()) {
    const ScopedAlarm alarm(*setup_.watch, setup_.awaited, resolve_timeout(timeout, {}));
    Patience(kLongestTimeout).poll_until([&] {
      return event_->query() || setup_.watch->has_failed();
    });
    // NCCL's kernels also end when it is aborted, with whatever they had by then.
    if (setup_.watch->has_failed()) raise(*setup_.watch->cause());
  }
  event_->block(current_stream(stream_->device()));
}

void PendingCall::check_not_forked() const {
  if (fork_generation_ != fork_generation()) {
    raise({ErrorKind::GroupNotFound, "this process was forked, and the call is its parent's"});
  }
}

void PendingCall::raise(const Cause& cause) const {
  throw_error(cause.kind, setup_.call.error_prefix(setup_.group_name) + cause.detail);
}

}  // namespace dist_c10d
