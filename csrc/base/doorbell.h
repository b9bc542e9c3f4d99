#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>
#include <ctime>
#include <span>

namespace dist_c10d {

/// Lets threads of any process sleep until something changes. Whoever changes it calls `ring`,
/// which makes a system call only if somebody sleeps.
///
/// Each side writes, fences, and then reads what the other writes: the sleeper its mark and then
/// the condition, the ringer the condition and then the mark. So at least one sees the other.
class Doorbell {
 public:
  void ring() { ring_all({this, 1}); }

  static void ring_all(std::span<Doorbell> bells) {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    for (Doorbell& bell : bells) {
      uint32_t seen = bell.word_.load(std::memory_order_relaxed);
      // Adding one clears the mark and changes the count, so a sleeper on its way in turns back.
      if ((seen & kSleeperMark) != 0 && bell.word_.compare_exchange_strong(seen, seen + 1)) {
        syscall(SYS_futex, &bell.word_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
      }
    }
  }

  /// May return early, or for no reason.
  template <class Condition>
  void sleep_unless(Condition condition, std::chrono::milliseconds limit) {
    const uint32_t marked = word_.fetch_or(kSleeperMark) | kSleeperMark;
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (condition()) return;
    const timespec timeout{limit.count() / 1000, limit.count() % 1000 * 1'000'000};
    syscall(SYS_futex, &word_, FUTEX_WAIT, marked, &timeout, nullptr, 0);
  }

 private:
  static constexpr uint32_t kSleeperMark = 1;
  // Members' bells lie side by side, and none should write to a line that the others write.
  alignas(64) std::atomic<uint32_t> word_;
};

}  // namespace dist_c10d
