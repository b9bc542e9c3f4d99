#pragma once

#include "base/member.h"
#include "membership/notice.h"
#include "membership/overlay.h"

namespace dist_c10d {

class Protocol;
class Recovery;

/// One group's health, for any thread. The `Protocol` decides everything. The watch holds its lock,
/// and feeds it the time and what comes over the links.
class Watch : public std::enable_shared_from_this<Watch> {
 public:
  /// They run on the thread that finds out, and must not block.
  struct Listeners {
    std::function<void()> on_failure;
    /// Called in order, and may use the watch. An `Error` means that the frame is malformed.
    std::function<void(int peer, std::string_view frame)> on_launch_frame;
    // These two run under the watch's lock.
    /// The member with this group rank has begun to leave, or has left.
    std::function<void(int)> on_departure;
    std::function<std::vector<CallState>()> latest_calls = [] { return std::vector<CallState>(); };
  };

  /// Backends from others have no `overlay`, and then only this member's own troubles are seen.
  Watch(Members members, int rank, std::unique_ptr<Overlay> overlay);
  ~Watch();

  bool has_links() const { return has_links_; }
  const Members& members() const { return members_; }
  const Member& self() const { return members_[rank_]; }

  /// Hands it to the monitor. `timeout` is the group's, and `heading` begins its `report`.
  void start(Duration timeout, Listeners listeners, std::string heading = "");
  /// Tells the others. After `Leaving`, this member's failures are its own affair.
  void announce(Notice::Type departure);
  /// Tells the others that this member has left, and makes later calls fail. Returns whether the
  /// group had failed before. With `is_rejoining`, the links go on showing who is gone for good.
  bool say_goodbye(bool is_rejoining);
  /// Gives the others up to `linger` to leave as well, and hangs up.
  void stop(Duration linger);

  // The first cause.

  bool has_failed() const { return failed_.load(std::memory_order_acquire); }
  std::optional<Cause> cause() const;
  /// Records `cause` and tells the others, unless there is an earlier one. Returns the first.
  Cause fail(Cause cause) EXCLUDES(mutex_);
  /// A transport lost its connection to `peer`, which is only ever the echo of something else.
  /// Waits briefly to learn what, and fails the group.
  Cause fail_for_disconnection(int peer, const std::string& symptom, bool in_collective);
  /// The same for a backend's fault that names nobody. It stands if nothing explains it.
  Cause fail_for_fault(const std::exception& fault, ErrorKind kind);
  /// The cause for an interpreter's interrupt of one of this member's calls.
  Cause interruption() const { return {ErrorKind::Aborted, self().name() + " was interrupted"}; }
  /// The cause for an unexpected error of this member's, such as running out of memory.
  Cause own_failure(const std::exception& error, ErrorKind kind = ErrorKind::Aborted) const {
    return {kind, self().name() + " failed: " + message_of(error)};
  }

  // Deadlines.

  /// The collective in progress. These cost a store or two: the monitor does the timing.
  void enter(int64_t number, Duration timeout) {
    position_.timeout.store(timeout, std::memory_order_relaxed);
    position_.reached.store(number, std::memory_order_release);
  }
  void finish(int64_t number) { position_.finished.store(number, std::memory_order_release); }
  /// Any other deadline. The group fails with `Timeout` unless the alarm is cancelled in time.
  uint64_t set_alarm(Awaited awaited, Duration timeout);
  void cancel_alarm(uint64_t alarm);

  // Calls on GPU streams.

  /// Sets an alarm that also goes off if a member leaves without having done its part.
  uint64_t begin_launch(Awaited awaited, MessageCounts messages, Duration timeout);
  /// For a launch that the GPU is done with. Returns the group's cause unless the result is sound.
  /// A member that gives up sends garbage, after its notice, so `catch_up` must come first.
  std::optional<Cause> end_launch(uint64_t alarm);
  bool is_in_doubt(uint64_t alarm);
  /// The members that launch this collective all the same fail with `Mismatch`.
  void announce_refusal(int64_t number, const std::string& call);
  /// For the peer's `on_launch_frame`. Never blocks.
  void send_launch_frame(int peer, std::string frame);
  /// Whether the member that relays between this one and `peer` has left in good order.
  bool has_lost_relay(int peer) const;

  // Recovery, and `dist-c10d status`.

  Locked<Recovery> recovery();
  void ping();
  void wait_for_pongs(Clock::time_point limit);
  /// Where each member is, by its answer since the waking time when they were `pinged`.
  std::string report(Clock::time_point pinged) const;

  // What the monitor does. Any thread that cannot wait for it may do so too.

  /// Acts on the notices that have been read from the links.
  void read_notices();
  /// The same, for all that have arrived.
  void catch_up();
  void tick();

 private:
  const Members members_;
  const int rank_;
  const bool has_links_;

  std::atomic<bool> failed_ = false;
  Position position_;

  /// Held from reading a notice until it has taken effect. It comes before `mutex_`.
  Mutex reading_;
  mutable Mutex mutex_;
  CondVar news_;
  std::unique_ptr<Overlay> overlay_ GUARDED_BY(mutex_);  ///< Until `stop`.
  Listeners listeners_ GUARDED_BY(mutex_);
  const std::unique_ptr<Protocol> protocol_ PT_GUARDED_BY(mutex_);
  std::string heading_ GUARDED_BY(mutex_);
  Duration timeout_ GUARDED_BY(mutex_){};
  /// The bootstrap may have collected some already.
  bool has_unread_notices_ GUARDED_BY(reading_) = true;
};

/// Cancels an alarm at the end of a scope.
class ScopedAlarm {
 public:
  ScopedAlarm(Watch& watch, Awaited awaited, Duration timeout)
      : watch_(watch), alarm_(watch.set_alarm(awaited, timeout)) {}
  ScopedAlarm(const ScopedAlarm&) = delete;
  ScopedAlarm& operator=(const ScopedAlarm&) = delete;
  ~ScopedAlarm() { watch_.cancel_alarm(alarm_); }

 private:
  Watch& watch_;
  uint64_t alarm_;
};

/// The monitor is the process's one thread that reads the links and keeps every group's deadlines,
/// so that calls need neither a clock nor a system call. It runs while there is a group to watch.
void start_monitoring(std::shared_ptr<Watch> watch);
void stop_monitoring(const Watch& watch);

}  // namespace dist_c10d
