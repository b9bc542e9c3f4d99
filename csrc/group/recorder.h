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
  enum class State : uint8_t { Running, Done, Failed, Withdrawn };

  CallInfo call;
  Ticks start = 0;
  Ticks end = 0;
  State state = State::Running;
};

/// A group's totals, and its most recent calls. It is on the path of every call.
class Recorder {
 public:
  struct Totals {
    int64_t calls = 0;
    int64_t failed_calls = 0;
    int64_t bytes = 0;
    Ticks waiting = 0;
    Ticks elapsed = 0;
  };
  struct Ticket {
    uint64_t index;
    Ticks start;
  };

  Ticket begin(const CallInfo& call) {
    const Ticks start = ticks_now();
    const Guard guard(locked_);
    CallRecord& record = recent_[begun_ % kCapacity];
    record.call = call;
    record.start = start;
    record.state = CallRecord::State::Running;
    return {begun_++, start};
  }

  /// Returns the call's duration.
  Ticks end(Ticket ticket, int64_t bytes, Ticks waited, bool failed) {
    const Ticks duration = ticks_now() - ticket.start;
    add(ticket, bytes, duration, waited, failed);
    return duration;
  }

  /// For a small call that waited for nobody. Only some are timed, and they stand for the rest.
  /// One thread at a time may call this.
  void end_quick_call(Ticket ticket, int64_t bytes) {
    if (quick_calls_++ % kQuickCallsPerSample == 0) {
      const Ticks sample = end(ticket, bytes, 0, false);
      // A sample during which the thread lost its core must not stand for the rest.
      quick_duration_ = quick_duration_ == 0 ? sample : std::min(sample, 2 * quick_duration_);
    } else {
      add(ticket, bytes, quick_duration_, 0, false);
    }
  }

  /// For a call that is going to begin again by another way.
  void withdraw(Ticket ticket) {
    const Guard guard(locked_);
    if (CallRecord* record = find(ticket)) record->state = CallRecord::State::Withdrawn;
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
      const CallRecord& record = recent_[index % kCapacity];
      if (record.state != CallRecord::State::Withdrawn) records.push_back(record);
    }
    return records;
  }

 private:
  static constexpr uint64_t kCapacity = 256;
  static constexpr uint64_t kQuickCallsPerSample = 16;

  /// A spin lock. It is held for a few stores, and takes one atomic operation to a mutex's two.
  struct Guard {
    explicit Guard(std::atomic_flag& locked) : locked(locked) {
      while (locked.test_and_set(std::memory_order_acquire)) std::this_thread::yield();
    }
    ~Guard() { locked.clear(std::memory_order_release); }
    std::atomic_flag& locked;
  };

  void add(Ticket ticket, int64_t bytes, Ticks duration, Ticks waited, bool failed) {
    const Guard guard(locked_);
    if (CallRecord* record = find(ticket)) {
      record->end = ticket.start + duration;
      record->state = failed ? CallRecord::State::Failed : CallRecord::State::Done;
    }
    ++totals_.calls;
    totals_.failed_calls += failed;
    totals_.bytes += bytes;
    totals_.waiting += waited;
    totals_.elapsed += duration;
  }

  /// Null if it has been overwritten.
  CallRecord* find(Ticket ticket) {
    return begun_ - ticket.index <= kCapacity ? &recent_[ticket.index % kCapacity] : nullptr;
  }

  mutable std::atomic_flag locked_;
  uint64_t begun_ = 0;
  Totals totals_;
  uint64_t quick_calls_ = 0;
  Ticks quick_duration_ = 0;
  std::array<CallRecord, kCapacity> recent_;
};

}  // namespace dist_c10d
