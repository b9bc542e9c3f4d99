#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>

#include "base/member.h"
#include "membership/notice.h"
#include "membership/overlay.h"

namespace dist_c10d {

inline constexpr int kAnyPeer = -1;

/// What a call is waiting for: the other members in a collective, or one end of a message.
struct Awaited {
  int64_t collective = 0;  ///< Its number; 0 for a message.
  int peer = kAnyPeer;
};

/// One group's health: who is still there, which deadlines run, and the first cause of its failure,
/// which every member comes to share.
class Watch : public std::enable_shared_from_this<Watch> {
 public:
  /// Backends from others have no `overlay`, and then only this member's own troubles are seen.
  Watch(Members members, int rank, std::unique_ptr<Overlay> overlay);

  /// They run on the thread that finds out, and must not block.
  struct Listeners {
    std::function<void()> on_failure;
    /// The member with this group rank has begun to leave, or has left.
    std::function<void(int)> on_departure;
    std::function<std::vector<CallState>()> latest_calls;
    std::function<void(int peer, std::string_view frame)> on_launch_frame;
  };
  /// How `report` introduces the group.
  struct Label {
    uint64_t id;
    std::string title;
  };

  /// During a call that has no limit, a member that is silent for `timeout` counts as lost.
  void start(Duration timeout, Listeners listeners, Label label = {});
  /// Tells the others that this member's collectives are over. Its failures are then its own
  /// affair.
  void begin_leaving();
  /// Tells the others that this member has left, and makes later calls fail. Returns whether the
  /// group had failed before. With `is_rejoining`, the links go on showing who is gone for good.
  bool say_goodbye(bool is_rejoining);
  /// Tells the others that this member has given up a reconnection, and wants no replacement.
  void withdraw();
  /// Throws `PeerLost` if one of these global ranks has done that.
  void check_none_withdrew(const std::vector<int>& global_ranks) const;
  /// Gives the others up to `linger` to leave as well, and hangs up.
  void stop(Duration linger);

  bool has_failed() const { return failed_.load(std::memory_order_acquire); }
  /// Records `cause` and tells the others, unless there is an earlier one. Returns the first.
  /// A cause takes effect only once its `after_collective` is finished.
  Cause fail(Cause cause);
  std::optional<Cause> cause() const;
  /// A transport lost its connection to `peer`, which is only ever the echo of something else.
  /// Waits briefly to learn what, and fails the group.
  Cause fail_for_disconnection(int peer, const std::string& symptom, bool in_collective);
  /// The same for a backend's fault that names nobody. `symptom` stands if nothing explains it.
  Cause fail_for_fault(Cause symptom);
  /// The cause for an interpreter's interrupt of one of this member's calls.
  Cause interruption() const { return {ErrorKind::Aborted, self().name() + " was interrupted"}; }
  /// The cause for an unexpected error of this member's, such as running out of memory.
  Cause own_failure(const std::exception& error) const {
    return {ErrorKind::Aborted, self().name() + " failed: " + message_of(error)};
  }
  std::vector<int> failed_ranks() const;
  /// Throws `PeerLost` if one of these global ranks is gone or, unlike this member, has turned to
  /// reconnecting the group after a death.
  void check_alive(const std::vector<int>& global_ranks) const;
  /// Returns when each member has answered or is gone, or after a moment. With `blames_the_mute`,
  /// the rest count as failed.
  void call_the_roll(bool blames_the_mute);

  /// The collective in progress. These cost a store or two: the monitor does the timing.
  void enter(int64_t number, Duration timeout) {
    running_timeout_.store(timeout, std::memory_order_relaxed);
    reached_.store(number, std::memory_order_release);
  }
  void finish(int64_t number) { finished_.store(number, std::memory_order_release); }

  /// Any other deadline. The group fails with `Timeout` unless the alarm is cancelled in time.
  uint64_t set_alarm(Awaited awaited, Duration timeout);
  void cancel_alarm(uint64_t alarm);

  // Calls on GPU streams, in launches.cpp. Several may be unfinished at once, and the backend
  // notices neither that a member has left nor that one has refused a call.

  /// Sets an alarm that also goes off if a member leaves without having done its part.
  uint64_t begin_launch(Awaited awaited, MessageCounts messages, Duration timeout);
  /// For a launch that the GPU is done with. Returns the group's cause unless the result is sound.
  /// A member that gives up sends garbage, after its notice, so `catch_up` must come first.
  std::optional<Cause> end_launch(uint64_t alarm);
  /// Whether it follows a refusal of this member's that some other has yet to match. It may then
  /// have been paired with that member's earlier call, so it must not end.
  bool is_in_doubt(uint64_t alarm);
  void send_launch_frame(int peer, std::string frame);
  bool has_lost_relay(int peer) const;
  /// Acts on every notice that has arrived.
  void catch_up();
  /// The members that launch this collective all the same fail with `Mismatch`.
  void announce_refusal(int64_t number, const std::string& call);

  // For `dist-c10d status`, in status.cpp.

  void ask_around();
  void wait_for_answers(Clock::time_point limit);
  /// Where each member is, by its answer since the time when they were `asked`.
  std::string report(Clock::time_point asked) const;

  bool has_links() const { return !peers_.empty(); }
  const Members& members() const { return members_; }
  const Member& self() const { return members_[rank_]; }

  // For the monitor.
  uint32_t id() const { return id_; }
  void read_notices();
  void tick();

 private:
  struct Peer {
    enum class State : uint8_t { Present, Leaving, Left, Dead, Silent };

    bool is_connected() const { return state == State::Present || state == State::Leaving; }
    bool has_retired() const { return state == State::Leaving || state == State::Left; }

    State state = State::Present;
    /// Nothing more will come from it.
    bool has_hung_up = false;
    bool is_rejoining = false;
    bool has_withdrawn = false;
    /// Its link ended without a last goodbye.
    bool has_died = false;
    bool is_blamed = false;
    Clock::time_point lost_at;
    int64_t reached = 0;
    /// When it was asked a question that it has yet to answer.
    std::optional<Clock::time_point> asked_at;
    Clock::time_point answered_at;
    /// Whom it could not reach, and what it was doing, when it last answered.
    Cause unreachable;
    std::vector<CallState> calls;
    MessageCounts launched;
    MessageCounts finished;
    /// As it counts them, once it has retired.
    MessageCounts its_total;
  };

  struct Alarm {
    uint64_t id = 0;
    Awaited awaited;
    Duration timeout{};
    /// Set for a launch: the messages with its peer, up to and including its own.
    std::optional<MessageCounts> launched;
    /// When the monitor first saw it, which spares calls the clock.
    std::optional<Clock::time_point> since;
    bool is_set = true;
  };

  /// A collective that some members have refused.
  struct Refusal {
    int members = 0;
    bool is_own = false;
    std::string detail;
  };

  // These expect `mutex_` to be held.
  bool is_relayed(int peer) const { return overlay_ && overlay_->next_hop(peer) != peer; }
  bool can_reach(int peer) const;
  /// Whether nothing is known of it, because its relay has hung up or does not answer.
  bool is_hidden(int peer) const;
  bool is_mute(int peer) const { return peers_[peer].asked_at && !is_hidden(peer); }
  void tell(int peer, const Notice& notice);
  void tell_peers(Notice notice);
  void note_hang_up(int peer, bool is_silent);
  /// Every collective up to this number is finished, on the GPU too.
  int64_t finished() const;
  std::optional<Cause> handle(int peer, std::string_view frame);
  Cause cause_of_loss(int peer) const;
  std::optional<Cause> find_loss(Clock::time_point now) const;
  bool is_gone(const Peer& peer) const;
  void ask_peers(Clock::time_point now);
  bool have_all_answered() const;
  std::vector<CallState> latest_calls() const;
  /// The alarms, and one for the collective in progress.
  std::vector<const Alarm*> time_waits(Clock::time_point now);
  std::optional<Cause> find_timeout(Clock::time_point now);
  std::optional<Cause> find_silence(const Alarm& alarm, Clock::time_point now) const;
  /// The members whose hosts have not even acknowledged this one's question.
  Cause find_unreachable(Clock::time_point now) const;
  Cause name_the_missing(const Alarm& alarm, Clock::time_point now) const;
  std::vector<Alarm>::iterator find_alarm(uint64_t id);
  void unset(Alarm& alarm);
  void note_refusal(int64_t number, int member, const std::string& detail);
  /// Why a launch can never finish well, if that is known.
  std::optional<Cause> find_doom(const Alarm& launch) const;

  const Members members_;
  const int rank_;
  const uint32_t id_;

  std::atomic<bool> failed_ = false;
  std::atomic<int64_t> reached_ = 0;
  std::atomic<int64_t> finished_ = 0;
  std::atomic<Duration> running_timeout_;

  /// Held from reading a notice until it has taken effect. It comes before `mutex_`.
  std::mutex reading_;
  mutable std::mutex mutex_;
  std::condition_variable news_;
  Listeners listeners_;
  std::optional<std::string> launch_frame_;
  Label label_{};
  std::optional<Cause> cause_;
  std::optional<Cause> postponed_;
  Duration timeout_{};
  bool leaving_ = false;
  bool is_rejoining_ = false;
  std::unique_ptr<Overlay> overlay_;  ///< Until `stop`.
  /// The bootstrap may have collected some already.
  bool has_unread_notices_ = true;
  std::vector<Peer> peers_;  ///< By group rank, or empty.
  /// By id. Those that are no longer set stay until they are half, so that each costs the same.
  std::vector<Alarm> alarms_;
  size_t unset_alarms_ = 0;
  uint64_t last_alarm_ = 0;
  std::map<int64_t, Refusal> refusals_;
  Alarm running_;  ///< For the collective in progress, from when the monitor first saw it.
  Clock::time_point last_asked_;
  std::optional<Clock::time_point> expired_at_;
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

}  // namespace dist_c10d
