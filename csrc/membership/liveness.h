#pragma once

#include <algorithm>
#include <utility>

#include "base/member.h"
#include "membership/notice.h"
#include "membership/topology.h"

namespace dist_c10d {

/// What one member knows of the others: who has exited, stopped or left, and where each last was.
/// It is given notices, hang-ups and the time, and does no I/O.
class Liveness {
 public:
  enum class State : uint8_t { Present, Leaving, Left, Dead, Silent };

  struct Peer {
    bool is_connected() const { return state == State::Present || state == State::Leaving; }
    bool has_retired() const { return state == State::Leaving || state == State::Left; }

    int rank = 0;
    /// Its own rank, or its relay's.
    int next_hop = 0;
    State state = State::Present;
    /// Nothing more will come from it.
    bool has_hung_up = false;
    bool is_rejoining = false;
    /// Its link ended without a last goodbye.
    bool has_died = false;
    Clock::time_point lost_at;
    /// As its last notice had them.
    int64_t reached = 0;
    MessageCounts messages;
    /// When it was sent a ping that it has yet to answer.
    std::optional<Clock::time_point> pinged_at;
    Clock::time_point answered_at;
    /// Whom it could not reach, and what it was doing, when it last answered.
    Cause unreachable;
    std::vector<CallState> calls;
  };

  /// `topology` is null for a group with no links.
  Liveness(const Members& members, int rank, const Topology* topology)
      : members_(members), rank_(rank) {
    for (int peer = 0; topology && peer < std::ssize(members); ++peer)
      peers_.push_back({peer, topology->next_hop(rank, peer)});
  }

  // Events. If one brings news of a loss, it returns the notice that passes that on.

  std::optional<Notice> receive(int peer, const Notice& notice, Clock::time_point now) {
    using enum Notice::Type;
    if (notice.type == Loss) {
      // A neighbour's end shows on its own link, after its last words.
      const int lost = notice.lost;
      if (lost < 0 || lost >= std::ssize(peers_) || peers_[lost].next_hop == lost)
        return std::nullopt;
      return hang_up(lost, /*is_silent=*/notice.cause.kind == ErrorKind::Timeout, now);
    }
    Peer& sender = peers_[peer];
    if (sender.state != State::Left) {
      sender.reached = notice.reached;
      sender.messages = notice.messages;
    }
    if (notice.type == Leaving) {
      sender.state = State::Leaving;
    } else if (notice.is_goodbye()) {
      sender.state = State::Left;
      sender.is_rejoining = notice.type == Rejoining;
      // With no link of its own, it has no other way to hang up.
      sender.has_hung_up = sender.next_hop != peer && !sender.is_rejoining;
    } else if (notice.type == Pong) {
      sender.pinged_at.reset();
      sender.answered_at = now;
      sender.calls = notice.calls;
      sender.unreachable = notice.cause;
    }
    return std::nullopt;
  }

  std::optional<Notice> hang_up(int peer, bool is_silent, Clock::time_point now) {
    Peer& lost = peers_[peer];
    if (std::exchange(lost.has_hung_up, true) || !(lost.is_connected() || lost.is_rejoining))
      return std::nullopt;
    lost.has_died = !is_silent;
    if (lost.is_connected()) {
      lost.state = is_silent ? State::Silent : State::Dead;
      lost.lost_at = now;
    }
    return Notice{.type = Notice::Type::Loss,
                  .cause = {is_silent ? ErrorKind::Timeout : ErrorKind::PeerLost},
                  .lost = peer};
  }

  /// Returns the members that are to be sent a ping.
  std::vector<int> ping(Clock::time_point now) {
    std::vector<int> pinged;
    for (Peer& peer : peers_) {
      if (!can_reach(peer) || peer.pinged_at) continue;
      peer.pinged_at = now;
      pinged.push_back(peer.rank);
    }
    return pinged;
  }

  /// This member has hung up on all.
  void stop() { is_stopped_ = true; }

  const Members& members() const { return members_; }
  int rank() const { return rank_; }
  /// By group rank, and empty for a group with no links.
  const std::vector<Peer>& peers() const { return peers_; }
  bool can_reach(const Peer& peer) const {
    return !is_stopped_ && peer.rank != rank_ && !peer.has_hung_up &&
           !peers_[peer.next_hop].has_hung_up;
  }
  /// Whether nothing is known of it, because its relay has hung up or does not answer.
  bool is_hidden(const Peer& peer) const {
    if (is_stopped_ || peer.next_hop == peer.rank || peer.has_hung_up) return false;
    const Peer& relay = peers_[peer.next_hop];
    return relay.has_hung_up || (relay.pinged_at && peer.pinged_at);
  }

  bool is_unresponsive(const Peer& peer) const { return peer.pinged_at && !is_hidden(peer); }
  bool have_all_answered() const {
    return std::ranges::none_of(
        peers_, [&](const Peer& peer) { return peer.pinged_at && can_reach(peer); });
  }

  Cause cause_of_loss(const Peer& peer) const {
    const Member& member = members_[peer.rank];
    const auto cause = [&](ErrorKind kind, const std::string& what) {
      return Cause{
          kind, member.name() + what, {member.global_rank}, peer.has_retired() ? peer.reached : 0};
    };
    if (peer.has_retired() && !peer.has_died)
      return cause(ErrorKind::PeerLost, " has shut the group down or exited");
    if (peer.state == State::Silent)
      return cause(ErrorKind::Timeout,
                   " is on a host that has gone silent to " + members_[rank_].name());
    return cause(ErrorKind::PeerLost, " exited");
  }

  /// A member that has left without finishing the collective `needed`, or else the first death,
  /// once that is old enough to fail the group.
  std::optional<Cause> find_loss(int64_t needed, Clock::time_point now) const {
    const Peer* first = nullptr;
    for (const Peer& peer : peers_) {
      if (peer.has_retired()) {
        if (peer.reached < needed) return cause_of_loss(peer);
      } else if (!peer.is_connected() && (!first || peer.lost_at < first->lost_at)) {
        first = &peer;
      }
    }
    if (first && now > first->lost_at + timing::kGraceAfterDeath) return cause_of_loss(*first);
    return std::nullopt;
  }

 private:
  const Members& members_;
  const int rank_;
  std::vector<Peer> peers_;
  bool is_stopped_ = false;
};

}  // namespace dist_c10d
