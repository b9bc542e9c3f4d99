#include "base/waiting.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <thread>
#include <utility>

#include "base/limits.h"
#include "base/process.h"
#include "dist_c10d/embedding.h"
#include "dist_c10d/errors.h"

namespace dist_c10d {
namespace {

std::atomic<void (*)()> interrupt_check;

/// Sleeps for a quarter of the time waited so far, which adds little to any wait.
class Backoff {
 public:
  void sleep() const {
    constexpr std::chrono::microseconds kShortest{50};
    std::this_thread::sleep_for(
        std::clamp<Clock::duration>((Clock::now() - start_) / 4, kShortest, kWaitSlice));
  }

 private:
  Clock::time_point start_ = Clock::now();
};

}  // namespace

void embedding::set_interrupt_check(void (*check)()) { interrupt_check = check; }

Clock::time_point waking_time() {
  constexpr Duration kLongestGap{250};
  struct Readings {
    std::mutex mutex;
    Clock::time_point last = Clock::now();
    Clock::time_point waking = last;
  };
  auto& [mutex, last, waking] = process_singleton<Readings>();
  const std::lock_guard lock(mutex);
  const auto now = Clock::now();
  const auto gap = now - std::exchange(last, now);
  return waking += gap > kLongestGap ? kWaitSlice : gap;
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
  return ms % 1000 == 0 ? c10::str(ms / 1000, " s") : c10::str(ms, " ms");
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
  for (const Backoff backoff; !ready(); backoff.sleep()) {
    if (!lasts()) return false;
  }
  return true;
}

Duration Deadline::remaining() const {
  return std::max(std::chrono::ceil<Duration>(time_ - waking_time()), Duration{1});
}

void wait_uninterruptibly(const std::function<bool()>& ready, Duration limit) {
  const auto deadline = Clock::now() + limit;
  for (const Backoff backoff; !ready() && Clock::now() < deadline;) backoff.sleep();
}

}  // namespace dist_c10d
