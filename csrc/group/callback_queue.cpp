#include "group/callback_queue.h"

#include <algorithm>
#include <system_error>
#include <thread>
#include <utility>

#include "base/background.h"
#include "dist_c10d/errors.h"

namespace dist_c10d {
namespace {

struct RunningCallback {
  CallbackQueue* queue = nullptr;
  int64_t number = 0;
};

thread_local RunningCallback this_threads_callback;

}  // namespace

void CallbackQueue::expect(int64_t number) {
  const MutexLock lock(mutex_);
  waiting_[number];
}

void CallbackQueue::add(int64_t number, std::function<void()> complete) {
  MutexLock lock(mutex_);
  waiting_[number == 0 ? ++newest_added_ : number].complete = std::move(complete);
  if (runners_ != 0) return supervise_if_needed();
  ++runners_;
  lock.unlock();
  run_in_background_or_here([self = shared_from_this()] { self->run(); });
}

bool CallbackQueue::lets_through(int64_t number, bool must_overtake) {
  const MutexLock lock(mutex_);
  if (oldest() < number && !must_overtake) return false;
  note_completion(number);
  return true;
}

int64_t CallbackQueue::oldest() const {
  return std::min(waiting_.empty() ? INT64_MAX : waiting_.begin()->first,
                  running_.empty() ? INT64_MAX : running_.begin()->first);
}

bool CallbackQueue::may_start_next() const {
  // A future that completes early must have had time to get its callbacks.
  return has_ended_call() && (running_.empty() || Clock::now() >= waiting_.begin()->second.since +
                                                                      timing::kCallbackStall);
}

void CallbackQueue::note_completion(int64_t number) {
  newest_completed_ = std::max(newest_completed_, number);
  const bool is_out_of_order = orders_calls_ && oldest() < newest_completed_;
  if (std::exchange(is_out_of_order_, is_out_of_order) != is_out_of_order)
    queues_out_of_order_ += is_out_of_order ? 1 : -1;
}

bool CallbackQueue::start(void (CallbackQueue::*task)()) {
  try {
    run_in_background([self = shared_from_this(), task] { (*self.*task)(); });
    return true;
  } catch (const std::system_error&) {
    return false;
  }
}

void CallbackQueue::supervise_if_needed() {
  if (!is_supervised_ && has_ended_call()) is_supervised_ = start(&CallbackQueue::supervise);
}

void CallbackQueue::run() {
  MutexLock lock(mutex_);
  while (may_start_next()) {
    auto next = waiting_.extract(waiting_.begin());
    const int64_t number = next.key();
    running_[number] = false;
    last_started_ = Clock::now();
    note_completion(number);
    supervise_if_needed();
    lock.unlock();

    const auto outer =
        std::exchange(this_threads_callback, {orders_calls_ ? this : nullptr, number});
    next.mapped().complete();
    next = {};  // Dropping a tensor may take Python's lock, so ours must not be held.
    this_threads_callback = outer;

    lock.lock();
    running_.erase(number);
    note_completion(number);
    has_changed_.notify_all();
    if (!running_.empty() && running_.rbegin()->first > number) break;  // That thread carries on.
  }
  --runners_;
}

void CallbackQueue::supervise() {
  MutexLock lock(mutex_);
  while (has_ended_call()) {
    if (may_start_next() && Clock::now() >= last_started_ + runners_ * timing::kCallbackStall) {
      runners_ += start(&CallbackQueue::run);
      last_started_ = Clock::now();
    }
    lock.unlock();
    std::this_thread::sleep_for(timing::kCallbackStall / 4);
    lock.lock();
  }
  is_supervised_ = false;
}

void CallbackQueue::hold_back(bool is_collective, Duration timeout) {
  if (const auto [queue, number] = this_threads_callback; queue != nullptr) {
    queue->hold_back_callback(number, is_collective, timeout);
  } else if (is_collective) {
    hold_back_outsider();
  }
}

void CallbackQueue::hold_back_callback(int64_t number, bool is_collective, Duration timeout) {
  MutexLock lock(mutex_);
  const auto is_first = [&]() REQUIRES(mutex_) { return running_.begin()->first == number; };
  if (!has_changed_.wait_for(mutex_, timeout, is_first)) {
    throw Timeout("after ", describe(timeout), ", the callback of call #", running_.begin()->first,
                  " has not returned, and that of #", number, " makes its calls only then");
  }
  if (is_collective && running_[number]) {
    throw InvalidArgument("another thread made a collective while the callback of call #", number,
                          " was running, so the members may not agree on the order of their calls; "
                          "wait for callbacks that make calls before making others");
  }
}

/// A callback that is added to a completed future runs at once, on the thread that adds it.
void CallbackQueue::hold_back_outsider() {
  MutexLock lock(mutex_);
  const int64_t completed = newest_completed_;
  if (oldest() >= completed) return;
  const auto is_in_the_way = [&](const auto& callback) {
    return callback.first <= completed && !callback.second;
  };
  const auto is_clear = [&]() REQUIRES(mutex_) {
    return std::ranges::none_of(running_, is_in_the_way);
  };
  if (has_changed_.wait_for(mutex_, timing::kLongestWaitForCallbacks, is_clear)) return;
  for (auto& callback : running_) callback.second |= is_in_the_way(callback);
}

}  // namespace dist_c10d
