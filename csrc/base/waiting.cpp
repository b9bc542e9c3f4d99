#include "base/waiting.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <thread>
#include <utility>

#include "base/mutex.h"
#include "base/process.h"
#include "dist_c10d/errors.h"

namespace dist_c10d {
namespace {

std::atomic<void (*)()> interrupt_check;

/// Each pause is a quarter of the time waited so far, which adds little to any wait.
bool poll_while(const std::function<bool()>& ready, const auto& goes_on) {
  for (const auto start = Clock::now(); !ready();) {
    if (!goes_on()) return false;
    std::this_thread::sleep_for(
        std::clamp<Clock::duration>((Clock::now() - start) / 4, timing::kShortestPoll, kWaitSlice));
  }
  return true;
}

}  // namespace

void embedding::set_interrupt_check(void (*check)()) { interrupt_check = check; }

Clock::time_point waking_time() {
  struct Readings {
    Clock::time_point last = Clock::now();
    Clock::time_point waking = last;
  };
  const auto readings = process_singleton<Synchronized<Readings>>().lock();
  const auto now = Clock::now();
  const auto gap = now - std::exchange(readings->last, now);
  return readings->waking += gap > timing::kLongestClockGap ? kWaitSlice : gap;
}

Duration resolve_timeout(Duration timeout, Duration fallback) {
  if (timeout == kDefaultTimeout) return fallback;
  if (timeout < kForever) {
    throw InvalidArgument("a timeout must be positive, 0 for the default or -1 for no limit, not ",
                          timeout.count(), " ms");
  }
  return timeout == kForever ? kLongestTimeout : std::min<Duration>(timeout, kLongestTimeout);
}

std::string describe(Duration duration) {
  const int64_t ms = duration.count();
  return ms % 1000 == 0 ? concat(ms / 1000, " s") : concat(ms, " ms");
}

bool is_embedded() { return interrupt_check.load() != nullptr; }

bool is_interruptible_thread() { return is_embedded() && gettid() == getpid(); }

void poll_interrupt() {
  if (!is_interruptible_thread()) return;
  try {
    interrupt_check.load()();
  } catch (const std::exception&) {
    throw embedding::Interrupt{std::current_exception()};
  }
}

bool Deadline::lasts() const {
  poll_interrupt();
  if (check_) check_();
  return waking_time() < time_;
}

bool Deadline::poll_until(const std::function<bool()>& ready) const {
  return poll_while(ready, [&] { return lasts(); });
}

Duration Deadline::remaining() const {
  return std::max(std::chrono::ceil<Duration>(time_ - waking_time()), Duration{1});
}

void wait_uninterruptibly(const std::function<bool()>& ready, Duration limit) {
  poll_while(ready, [deadline = Clock::now() + limit] { return Clock::now() < deadline; });
}

}  // namespace dist_c10d
