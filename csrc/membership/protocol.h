#pragma once

#include "membership/launches.h"
#include "membership/recovery.h"

namespace dist_c10d {

/// One member's side of the membership protocol: its parts, and what it tells the others. It is
/// given events and the time, and has neither locks nor I/O, so a test can run thousands.
class Protocol {
 public:
  using Type = Notice::Type;

  struct Links {
    /// Null for a group that has none.
    const Topology* topology = nullptr;
    std::function<void(int peer, const Notice&)> send;
    /// Whether a neighbour's host has yet to acknowledge what it was sent.
    std::function<bool(int)> is_unacknowledged;
    /// What this member says of itself in a pong.
    std::function<std::vector<CallState>()> latest_calls;
  };

  Protocol(const Members& members, int rank, const Position& position, Links links)
      : liveness(members, rank, links.topology),
        deadlines(liveness, position, links.is_unacknowledged),
        position_(position),
        links_(std::move(links)) {}

  /// Acts on any notice but a failure, whose cause the caller gives to `fail`.
  void receive(int peer, const Notice& notice, Clock::time_point now) {
    pass_on(liveness.receive(peer, notice, now));
    if (notice.type == Type::Withdrawn) recovery.note_withdrawal(peer);
    if (notice.type == Type::Refusal) launches.note_refusal(notice.refused, peer, notice.text);
    if (notice.type == Type::Ping)
      tell(peer, {.type = Type::Pong,
                  .cause = deadlines.find_unreachable(now),
                  .calls = links_.latest_calls()});
  }
  void hang_up(int peer, bool is_silent, Clock::time_point now) {
    pass_on(liveness.hang_up(peer, is_silent, now));
  }

  /// Returns a cause for `fail`, if there is one by now.
  std::optional<Cause> tick(Duration group_timeout, Clock::time_point now) {
    const std::optional<Cause>& postponed = first_cause.postponed();
    if (postponed && finished() >= postponed->after_collective) return postponed;
    for (const Deadlines::Alarm& alarm : deadlines.alarms()) {
      if (postponed || !alarm.launched) continue;
      if (auto failure = launches.find_failure(alarm)) return failure;
    }
    const int64_t reached = position_.reached;
    const bool needs_all = reached != position_.finished && !postponed;
    if (auto loss = liveness.find_loss(needs_all ? reached : 0, now)) return loss;
    auto [timeout, pings] = deadlines.tick(group_timeout, now);
    for (const int peer : pings) tell(peer, {.type = Type::Ping});
    return timeout;
  }

  /// Returns whether the cause has taken effect.
  bool fail(Cause cause) {
    if (!first_cause.offer(std::move(cause), finished())) return false;
    // Everyone passes the cause on, so that on each link it precedes whatever it leads to.
    if (!is_leaving_) tell_all({.type = Type::Failure, .cause = *first_cause.in_effect()});
    return true;
  }

  void tell(int peer, Notice notice) {
    if (liveness.peers().empty() || !liveness.can_reach(liveness.peers()[peer])) return;
    const Launches::Traffic& traffic = launches.traffic(peer);
    notice.reached = notice.is_goodbye() ? finished() : position_.reached.load();
    notice.messages = notice.is_goodbye() ? traffic.finished : traffic.launched;
    links_.send(peer, notice);
  }
  void tell_all(const Notice& notice) {
    is_leaving_ |= notice.type == Type::Leaving;
    for (const Liveness::Peer& peer : liveness.peers()) tell(peer.rank, notice);
  }

  Liveness liveness;
  Deadlines deadlines;
  Launches launches{liveness, deadlines};
  FirstCause first_cause;
  Recovery recovery{liveness, first_cause};

 private:
  int64_t finished() const { return launches.finished(position_.finished); }
  /// Everyone passes a loss on, since any relay may be gone too.
  void pass_on(const std::optional<Notice>& loss) {
    if (!loss || !links_.topology->has_relays()) return;
    for (const int neighbour : links_.topology->neighbours(liveness.rank())) tell(neighbour, *loss);
  }

  const Position& position_;
  const Links links_;
  bool is_leaving_ = false;
};

}  // namespace dist_c10d
