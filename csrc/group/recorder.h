#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <thread>
#include <vector>

#include "base/ticks.h"
#include "group/call_info.h"

namespace dist_c10d {

struct CallRecord {
  enum class State : uint8_t { Running, Done, Failed };

  CallInfo call;
  Clock::time_point start;
  Clock::time_point end;
  State state = State::Running;
};

/// A group's totals, and its most recent calls. It is on the path of every call.
class Recorder {
 public:
  struct Totals {
    int64_t calls = 0;
    int64_t failed_calls = 0;
    int64_t bytes = 0;
    Clock::duration waiting{};
    Clock::duration elapsed{};
  };
  struct Ticket {
    uint64_t index;
    Ticks start;
  };

  Ticket begin(const CallInfo& call) {
    const Ticks start = ticks_now();
    const Guard guard(locked_);
    Entry& entry = recent_[begun_ % kCapacity];
    entry.call = call;
    entry.start = start;
    entry.state = CallRecord::State::Running;
    return {begun_++, start};
  }

  /// Returns the call's duration.
  Ticks end(Ticket ticket, int64_t bytes, Clock::duration waited, bool failed) {
    const Ticks now = ticks_now();
    const Guard guard(locked_);
    if (begun_ - ticket.index <= kCapacity) {
      Entry& entry = recent_[ticket.index % kCapacity];
      entry.end = now;
      entry.state = failed ? CallRecord::State::Failed : CallRecord::State::Done;
    }
    ++totals_.calls;
    totals_.failed_calls += failed;
    totals_.bytes += bytes;
    totals_.waiting += waited;
    elapsed_ += now - ticket.start;
    return now - ticket.start;
  }

  Totals totals() const {
    const TickScale scale;
    const Guard guard(locked_);
    Totals totals = totals_;
    totals.elapsed = std::max(scale.duration(elapsed_), totals.waiting);
    return totals;
  }

  /// Oldest first.
  std::vector<CallRecord> recent() const {
    std::vector<CallRecord> records;
    records.reserve(kCapacity);
    const TickScale scale;
    const Guard guard(locked_);
    for (uint64_t index = begun_ - std::min(begun_, kCapacity); index < begun_; ++index) {
      const auto& [call, start, end, state] = recent_[index % kCapacity];
      records.push_back({call, scale.time(start), scale.time(end), state});
    }
    return records;
  }

 private:
  static constexpr uint64_t kCapacity = 256;

  struct Entry {
    CallInfo call;
    Ticks start = 0;
    Ticks end = 0;
    CallRecord::State state = CallRecord::State::Running;
  };

  /// A spin lock. It is held for a few stores, and takes one atomic operation to a mutex's two.
  struct Guard {
    explicit Guard(std::atomic_flag& locked) : locked(locked) {
      while (locked.test_and_set(std::memory_order_acquire)) std::this_thread::yield();
    }
    ~Guard() { locked.clear(std::memory_order_release); }
    std::atomic_flag& locked;
  };

  mutable std::atomic_flag locked_;
  uint64_t begun_ = 0;
  Totals totals_;
  Ticks elapsed_ = 0;
  std::array<Entry, kCapacity> recent_;
};

}  // namespace dist_c10d
