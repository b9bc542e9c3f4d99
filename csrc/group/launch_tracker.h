#pragma once

#include <c10/core/Event.h>

#include <deque>

#include "backend/launch_ledger.h"
#include "base/mutex.h"
#include "group/replay_watch.h"
#include "membership/watch.h"

namespace dist_c10d {

/// A call that is on a GPU stream.
struct Launch {
  /// A group rank, or `kEveryone`.
  int peer;
  c10::Stream stream;
  /// The graph that it was captured into, or 0.
  uint64_t capture;
  std::optional<c10::Event> end;
  LaunchLedger::Position position;
  uint64_t alarm = 0;
  /// Receives that nobody has waited for, which a program may leave behind.
  std::atomic<bool> is_optional = false;
  /// The GPU has passed it. The tracker's lock guards this.
  bool is_passed = false;
  /// Runs just before `has_ended` is set, with no lock held.
  std::function<void(const std::optional<Cause>&)> on_end;

  std::atomic<bool> has_ended = false;
  std::optional<Cause> error;
};

/// Finds out how a group's launches end. That the GPU has passed a call proves nothing, so each
/// ends well only once the ledger confirms it.
class LaunchTracker : public std::enable_shared_from_this<LaunchTracker> {
 public:
  LaunchTracker(std::shared_ptr<Watch> watch, std::shared_ptr<GpuBackend> backend);

  /// Comes before a launch, which may block until the others hear of it. A thread polls from now
  /// until it has ended, whether or not anybody waits.
  void begin();
  /// Follows each `begin`, with null if there is nothing to track.
  void add(std::shared_ptr<Launch> launch);
  /// Ends the launches that are confirmed, and all of them if the group has failed.
  void poll();
  /// Blocks until it has ended.
  void wait(const Launch& launch);
  /// Blocks until those added so far have ended.
  void wait_for_collectives();
  /// Takes a `LaunchFrame` of this peer's. Throws if it is malformed.
  void receive(int peer, std::string_view bytes);
  ReplayWatch& replays() const { return *replays_; }

  /// The program has been told of the group's failure.
  void note_reported() { is_reported_ = true; }
  /// The group's cause, if it spoilt a launch and the program has not been told.
  std::optional<Cause> unreported_failure() const {
    return has_spoilt_a_launch_ && !is_reported_ ? watch_->cause() : std::nullopt;
  }

 private:
  using Launches = std::deque<std::shared_ptr<Launch>>;

  void note_passed() REQUIRES(mutex_);
  bool is_sound(const Launch& launch) const;
  void poll_while_pending();

  const std::shared_ptr<Watch> watch_;
  const std::shared_ptr<GpuBackend> backend_;
  LaunchLedger& ledger_;
  const std::shared_ptr<ReplayWatch> replays_;
  std::atomic<bool> has_spoilt_a_launch_ = false;
  std::atomic<bool> is_reported_ = false;

  Mutex mutex_;
  /// By peer. Each list is in the order in which the GPU runs it, and none is empty.
  std::map<int, Launches> pending_ GUARDED_BY(mutex_);
  std::weak_ptr<Launch> last_collective_ GUARDED_BY(mutex_);
  int begun_ GUARDED_BY(mutex_) = 0;
  bool is_polled_ GUARDED_BY(mutex_) = false;
};

}  // namespace dist_c10d
