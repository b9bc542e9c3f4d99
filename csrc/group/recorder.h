#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <thread>
#include <vector>

#include "base/waiting.h"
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
    Clock::time_point start;
  };

  Ticket begin(const CallInfo& call) {
    const auto start = Clock::now();
    const Guard guard(locked_);
    CallRecord& record = recent_[begun_ % kCapacity];
    record.call = call;
    record.start = start;
    record.state = CallRecord::State::Running;
    return {begun_++, start};
  }

  /// Returns the call's duration.
  Clock::duration end(Ticket ticket, int64_t bytes, Clock::duration waited, bool failed) {
    const auto now = Clock::now();
    const Guard guard(locked_);
    if (begun_ - ticket.index <= kCapacity) {
      CallRecord& record = recent_[ticket.index % kCapacity];
      record.end = now;
      record.state = failed ? CallRecord::State::Failed : CallRecord::State::Done;
    }
    ++totals_.calls;
    totals_.failed_calls += failed;
    totals_.bytes += bytes;
    totals_.waiting += waited;
    totals_.elapsed += now - ticket.start;
    return now - ticket.start;
  }

  Totals totals() const {
    const Guard guard(locked_);
    return totals_;
  }

  /// Oldest first.
  std::vector<CallRecord> recent() const {
    std::vector<CallRecord> records;
    records.reserve(kCapacity);
    const Guard guard(locked_);
    for (uint64_t index = begun_ - std::min(begun_, kCapacity); index < begun_; ++index) {
      records.push_back(recent_[index % kCapacity]);
    }
    return records;
  }

 private:
  static constexpr uint64_t kCapacity = 256;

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
  std::array<CallRecord, kCapacity> recent_;
};

}  // namespace dist_c10d
