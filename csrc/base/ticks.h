// The cheapest clock there is, for the record of calls. No deadline depends on it. Two readings of
// `Clock` take a fifth of a small call's own time.
#pragma once

#include <cstdint>

#include "base/waiting.h"

namespace dist_c10d {

using Ticks = int64_t;

inline Ticks ticks_now() {
#if defined(__x86_64__)
  return static_cast<Ticks>(__builtin_ia32_rdtsc());
#else
  return Clock::now().time_since_epoch().count();
#endif
}

/// Converts ticks at the rate measured between the loading of the library and now.
class TickScale {
 public:
  Clock::duration duration(Ticks ticks) const {
    return Clock::duration(static_cast<int64_t>(static_cast<double>(ticks) * per_tick_));
  }
  Clock::time_point time(Ticks moment) const { return now_.time - duration(now_.ticks - moment); }

 private:
  struct Reading {
    /// Tries again if the thread was preempted between the two clocks.
    Reading() {
      constexpr Ticks kLongestReading = 50'000;
      do {
        ticks = ticks_now();
        time = Clock::now();
      } while (ticks_now() - ticks > kLongestReading);
    }
    Ticks ticks;
    Clock::time_point time;
  };
  static const Reading kOrigin;

  Reading now_;
  double per_tick_ = static_cast<double>((now_.time - kOrigin.time).count()) /
                     static_cast<double>(now_.ticks - kOrigin.ticks);
};

inline const TickScale::Reading TickScale::kOrigin;

}  // namespace dist_c10d
