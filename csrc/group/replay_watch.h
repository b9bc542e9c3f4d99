#pragma once

#include <set>

#include "backend/launch_ledger.h"
#include "membership/watch.h"

namespace dist_c10d {

/// Gives a deadline to the calls in CUDA graphs, whose replays pass the library by. The graph sets
/// a flag in host memory before each call and clears it afterwards, and a thread watches the flags.
class ReplayWatch : public std::enable_shared_from_this<ReplayWatch> {
 public:
  explicit ReplayWatch(std::shared_ptr<Watch> watch) : watch_(std::move(watch)) {}

  /// Captures a call with this peer, or with `kEveryone`, between its two writes.
  void capture(int peer, const c10::Stream& stream, Duration timeout,
               c10::function_ref<void()> call);
  void receive(int peer, const LaunchFrame& frame);

 private:
  struct Key {
    int peer;
    Duration timeout;
    /// Tells apart graphs that may be replayed side by side, and bounds the number of flags.
    uint64_t graph;

    auto operator<=>(const Key&) const = default;
  };
  struct Flag {
    uint8_t* byte = nullptr;
    Clock::time_point set_at;
  };

  std::optional<Key> find_overdue();
  void watch_until_failure();
  /// Asks the members whether they are replaying too.
  Cause name_the_missing(const Key& key);

  const std::shared_ptr<Watch> watch_;
  Mutex mutex_;
  std::map<Key, Flag> flags_ GUARDED_BY(mutex_);
  std::set<int> replaying_ GUARDED_BY(mutex_);
};

}  // namespace dist_c10d
