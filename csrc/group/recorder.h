// What a group remembers of its calls, and the forms in which users see that.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

#include <algorithm>
#include <array>

#include "base/mutex.h"
#include "base/text.h"
#include "membership/notice.h"

namespace dist_c10d {

/// The cheapest clock there is. No deadline depends on it. Two readings of `Clock` take a fifth of
/// a small call's own time.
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

/// What is known of a call apart from its tensors.
struct CallInfo {
  const char* name = "";
  /// Its place among the group's collectives; 0 for a message.
  int64_t number = 0;
  int64_t bytes = 0;
  Duration timeout{};
  /// The global rank of the root, or of a message's other end.
  int root = -1;
  c10::Device device = c10::kCPU;
  c10::ScalarType dtype = c10::ScalarType::Undefined;
  std::optional<ReduceOp> op;

  std::string title() const { return number == 0 ? name : concat(name, " #", number); }
  /// How its errors begin: `all_reduce #41 on "tp": `.
  std::string error_prefix(const std::string& group) const {
    return title() + " on " + quote(group) + ": ";
  }
};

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
  struct Ticket {
    uint64_t index;
    Ticks start;
  };

  Ticket begin(const CallInfo& call) {
    const Ticks start = ticks_now();
    const MutexLock lock(mutex_);
    Entry& entry = recent_[begun_ % kCapacity];
    entry.call = call;
    entry.start = start;
    entry.state = CallRecord::State::Running;
    return {begun_++, start};
  }

  /// Returns the call's duration.
  Ticks end(Ticket ticket, int64_t bytes, Clock::duration waited, bool failed) {
    const Ticks now = ticks_now();
    const MutexLock lock(mutex_);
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

  /// Both of those, for a call that has ended well.
  void add(const CallInfo& call, Ticks start, Ticks end) {
    const MutexLock lock(mutex_);
    recent_[begun_++ % kCapacity] = {call, start, end, CallRecord::State::Done};
    ++totals_.calls;
    totals_.bytes += call.bytes;
    elapsed_ += end - start;
  }

  /// Without the id and the time of creation.
  GroupStats totals() const {
    const TickScale scale;
    const MutexLock lock(mutex_);
    GroupStats totals = totals_;
    totals.moving = std::max(scale.duration(elapsed_), totals.waiting) - totals.waiting;
    return totals;
  }

  /// Oldest first.
  std::vector<CallRecord> recent() const {
    std::vector<CallRecord> records;
    records.reserve(kCapacity);
    const TickScale scale;
    const MutexLock lock(mutex_);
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

  mutable QuickMutex mutex_;
  uint64_t begun_ GUARDED_BY(mutex_) = 0;
  GroupStats totals_ GUARDED_BY(mutex_);
  Ticks elapsed_ GUARDED_BY(mutex_) = 0;
  std::array<Entry, kCapacity> recent_ GUARDED_BY(mutex_);
};

/// The oldest collective that is running, or else the last call; and the oldest running message.
std::vector<CallState> latest_of(const std::vector<CallRecord>& records);

struct GroupTrace {
  std::string name;
  uint64_t id = 0;
  int global_rank = 0;
  std::vector<int> global_ranks;
  std::optional<std::string> error;
  std::vector<CallRecord> calls;
};

/// Writes Chrome's trace format, with a process for each rank and a thread for each group. An
/// ordinary file appears whole or not at all; a symlink, device or FIFO is written through. Throws
/// `InvalidArgument` if it cannot be written.
void write_trace(const std::string& path, const std::vector<GroupTrace>& groups);

}  // namespace dist_c10d
