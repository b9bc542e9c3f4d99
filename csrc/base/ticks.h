// The cheapest clock there is, for records and statistics. No deadline depends on it.
#pragma once

#include <chrono>
#include <cstdint>

namespace dist_c10d {

using Ticks = int64_t;

inline Ticks ticks_now() {
#if defined(__x86_64__)
  return static_cast<Ticks>(__builtin_ia32_rdtsc());
#else
  return std::chrono::steady_clock::now().time_since_epoch().count();
#endif
}

/// Converts ticks at the rate measured between the loading of the library and now.
class TickScale {
 public:
  std::chrono::nanoseconds duration(Ticks ticks) const {
    return std::chrono::nanoseconds(
        static_cast<int64_t>(static_cast<double>(ticks) * ns_per_tick_));
  }
  std::chrono::system_clock::time_point time(Ticks moment) const {
    return wall_now_ - duration(now_.ticks - moment);
  }

 private:
  struct Reading {
    Ticks ticks = ticks_now();
    std::chrono::steady_clock::time_point time = std::chrono::steady_clock::now();
  };
  static const Reading kOrigin;

  Reading now_;
  std::chrono::system_clock::time_point wall_now_ = std::chrono::system_clock::now();
  double ns_per_tick_ = std::chrono::duration<double, std::nano>(now_.time - kOrigin.time).count() /
                        static_cast<double>(now_.ticks - kOrigin.ticks);
};

inline const TickScale::Reading TickScale::kOrigin{};

}  // namespace dist_c10d
