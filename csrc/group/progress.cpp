#include "group/progress.h"

#include <sched.h>

#include <system_error>
#include <utility>

namespace dist_c10d {
namespace {

constexpr int kSpinsPerRound = 64;
// These are quicker, and so take about as long as one round of the others.
constexpr int kShortPathSpins = 128;
constexpr int kNapsBetweenExits = 20;

thread_local bool is_helper = false;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

/// Increments a number whose exact value does not matter, without the cost of an atomic operation.
void bump(std::atomic<uint64_t>& count) {
  count.store(count.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
}

}  // namespace

void Progress::post(CollectiveRequest& request, c10::function_ref<void()> take_number) {
  Requests ended;
  MutexLock lock(mutex_);
  take_number();
  const bool was_idle = pending_++ == 0;
  const bool is_first = collectives_.empty() && !is_halted_;
  collectives_.push(request);
  advance(ended, first_attempts(request.is_blocking));
  // The watch times the collective in progress. The time in the queue counts too.
  if (!is_first && request.is_pending) {
    request.alarm = watch_.set_alarm({request.call.number}, request.call.timeout);
  }
  const bool needs_helper = claim_helper(request.is_blocking);
  lock.unlock();
  end_all(ended, /*wakes_others=*/!was_idle);
  if (needs_helper) start_helper();
}

void Progress::post(std::span<MessageRequest* const> requests) {
  Requests ended;
  MutexLock lock(mutex_);
  const bool was_idle = pending_ == 0;
  const bool is_blocking = requests.front()->is_blocking;
  Messages messages;
  for (MessageRequest* request : requests) {
    ++pending_;
    is_abandoned_ ? messages.push(*request) : backend_.post(*request, messages);
  }
  take_messages(messages, ended);
  advance(ended, first_attempts(is_blocking));
  for (MessageRequest* request : requests) {
    if (!request->is_pending) continue;
    request->alarm = watch_.set_alarm({.peer = request->peer}, request->call.timeout);
  }
  const bool needs_helper = claim_helper(is_blocking);
  lock.unlock();
  end_all(ended, /*wakes_others=*/!was_idle);
  if (needs_helper) start_helper();
}

bool Progress::try_move(const Message& message) {
  const MutexLock lock(mutex_);
  if (pending_ != 0 || watch_.has_failed()) return false;
  for (int attempts = backend_.polling() == Polling::Spin ? kShortPathSpins : 1;; relax()) {
    const Attempt attempt = backend_.try_move(message);
    if (attempt != Attempt::NotYet || --attempts == 0) return attempt == Attempt::Done;
  }
}

int Progress::first_attempts(bool is_blocking) {
  if (!is_blocking) return 1;
  bump(attention_);
  return backend_.polling() == Polling::Spin ? kSpinsPerRound : 1;
}

[[gnu::noinline]] void Progress::start_helper() {
  helpers_->add(1);
  try {
    run_in_background([this, alive = owner_.keep_alive(), helpers = helpers_]() mutable {
      is_helper = true;
      help();
      alive.reset();
      is_helper = false;
      helpers->done();
    });
  } catch (const std::system_error& error) {
    helpers_->done();
    // The others would be left waiting for work that nobody drives.
    watch_.fail(watch_.own_failure(error));
    mutex_.lock();
    drive(1);
  }
}

void Progress::advance(Requests& ended, int attempts) {
  for (const uint64_t ends = ends_; pending_ != 0; relax()) {
    if (!is_abandoned_) {
      Messages messages;
      backend_.advance_messages(messages);
      take_messages(messages, ended);
      advance_collectives(ended);
    }
    if (ends_ != ends || --attempts == 0) break;
  }
  if (watch_.has_failed()) [[unlikely]]
    abandon(ended);
}

void Progress::hand_over(Request& request, Requests& ended) {
  request.is_pending = false;
  request.was_abandoned = is_abandoned_;
  ended.push(request);
  --pending_;
  ++ends_;
}

void Progress::advance_collectives(Requests& ended) {
  while (!collectives_.empty() && !is_halted_) {
    auto& request = static_cast<CollectiveRequest&>(collectives_.front());
    if (!is_running_) {
      if (watch_.has_failed()) return;
      watch_.enter(request.call.number, request.call.timeout);
      is_running_ = true;
    }
    try {
      const bool is_done = request.advance();
      if (late_since_ && (is_done || !backend_.awaits_members())) {
        request.waited += Clock::now() - *std::exchange(late_since_, std::nullopt);
      }
      if (!is_done) return;
      watch_.finish(request.call.number);
    } catch (...) {
      request.exception = std::current_exception();
      is_halted_ = true;
    }
    is_running_ = false;
    hand_over(collectives_.pop(), ended);
  }
}

void Progress::take_messages(Messages& messages, Requests& ended) {
  while (!messages.empty()) {
    auto& request = static_cast<MessageRequest&>(messages.pop());
    request.exception = request.failure;
    if (!request.is_send) request.source = request.peer;
    try {
      if (!request.exception && !is_abandoned_) request.deliver();
    } catch (...) {
      request.exception = std::current_exception();
    }
    hand_over(request, ended);
  }
}

[[gnu::noinline]] void Progress::abandon(Requests& ended) {
  // With nothing pending, the backend is left to deliver the last bytes of calls that have ended.
  if (!std::exchange(is_abandoned_, true) && pending_ != 0) {
    Messages messages;
    backend_.abandon(messages);
    take_messages(messages, ended);
  }
  while (!collectives_.empty()) hand_over(collectives_.pop(), ended);
}

void Progress::end_all(Requests& ended, bool wakes_others) {
  if (ended.empty()) return;
  bool has_more_to_do = false;
  while (!ended.empty()) {
    Request& request = ended.pop();
    const int64_t halted_at = request.exception ? request.call.number : 0;
    if (request.alarm != 0) watch_.cancel_alarm(request.alarm);
    has_more_to_do |= owner_.end(request);
    if (halted_at == 0) [[likely]]
      continue;
    const MutexLock lock(mutex_);
    watch_.finish(halted_at);
    is_halted_ = false;
    wakes_others = true;
  }
  if (wakes_others) wake();
  if (has_more_to_do) owner_.after_ends();
}

bool Progress::poll() {
  if (!mutex_.try_lock()) return false;
  drive(1);
  return true;
}

uint64_t Progress::drive(int attempts) {
  MutexLock lock(mutex_, std::adopt_lock);
  Requests ended;
  advance(ended, attempts);
  const bool is_stalled = ended.empty() && is_running_ && !is_abandoned_;
  if (is_stalled && !late_since_ && backend_.awaits_members()) late_since_ = Clock::now();
  const uint64_t events = backend_.moves() + ends_;
  lock.unlock();
  end_all(ended, /*wakes_others=*/true);
  return events;
}

void Progress::drive_until(Condition is_over, bool is_waiter, bool is_interruptible,
                           Clock::time_point limit) {
  const Polling polling = backend_.polling();
  const int spins = polling == Polling::Spin ? kSpinsPerRound : 1;
  uint64_t seen = 0;
  const auto has_moved = [&](int attempts) {
    if (is_waiter) bump(attention_);
    mutex_.lock();
    const uint64_t events = drive(attempts);
    return std::exchange(seen, events) != events;
  };
  has_moved(is_waiter ? spins : 1);
  if (is_over()) return;

  // The helper polls only while something is moving, since it takes its time from the program's.
  for (auto last_moved = is_waiter ? Clock::now() : Clock::time_point(); !is_over();) {
    const auto now = Clock::now();
    if (now >= limit) return;
    const auto stalled = now - last_moved;
    bool moved = false;
    if (polling == Polling::Spin && stalled < timing::kSpinTime) {
      moved = has_moved(spins);
    } else if (polling != Polling::None && stalled < timing::kYieldTime) {
      sched_yield();
      moved = has_moved(1);
    } else {
      backend_.before_sleep();
      backend_.doorbell().sleep_unless(
          [&] { return (moved = has_moved(1)) || is_over(); },
          std::min(timing::kSleepSlice, std::chrono::ceil<Duration>(limit - now)));
      moved = moved || has_moved(1);
      if (is_interruptible && !is_over()) poll_interrupt();
    }
    if (moved) last_moved = Clock::now();
  }
}

[[gnu::noinline]] void Progress::wait(Condition is_over) {
  try {
    drive_until(is_over, /*is_waiter=*/true, /*is_interruptible=*/true);
  } catch (const embedding::Interrupt&) {
    // That ends every request, after which nothing writes to their tensors.
    watch_.fail(watch_.interruption());
    drive_until(is_over, /*is_waiter=*/true, /*is_interruptible=*/false);
    throw;
  }
}

void Progress::wait_until(Condition is_over, Clock::time_point limit) {
  drive_until(is_over, /*is_waiter=*/true, /*is_interruptible=*/true, limit);
}

bool Progress::has_passed(int64_t number) {
  const MutexLock lock(mutex_);
  return collectives_.empty() || collectives_.front().call.number > number;
}

void Progress::hurry() {
  is_hurried_ = true;
  helper_doorbell_.ring();
}

void Progress::dismiss_helper() {
  hurry();
  if (!is_helper) helpers_->wait_for(timing::kTimeToStop);
}

void Progress::help() {
  const auto is_idle = [&] {
    const MutexLock lock(mutex_);
    return pending_ == 0;
  };
  for (int naps = 0;;) {
    uint64_t attention = attention_;
    helper_doorbell_.sleep_unless([&] { return is_hurried_.load(); }, timing::kHelperNap);
    if (is_hurried_.exchange(false)) attention = attention_;
    if (attention_ == attention) {
      drive_until([&] { return attention_ != attention || is_idle(); }, /*is_waiter=*/false,
                  /*is_interruptible=*/false);
    }
    if (++naps < kNapsBetweenExits && !watch_.has_failed()) continue;
    naps = 0;
    const MutexLock lock(mutex_);
    has_helper_ = pending_ != 0;
    if (!has_helper_) return;
  }
}

}  // namespace dist_c10d
