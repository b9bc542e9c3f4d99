#pragma once

#include <set>

#include "membership/first_cause.h"
#include "membership/liveness.h"

namespace dist_c10d {

/// This member's view of who remains for the group's successor. frontend/recovery.cpp merges the
/// survivors' views. Its lists are of global ranks.
class Recovery {
 public:
  Recovery(const Liveness& liveness, const FirstCause& first_cause)
      : liveness_(liveness), first_cause_(first_cause) {}

  void set_rejoining(bool is_rejoining) { is_rejoining_ = is_rejoining; }
  bool is_rejoining() const { return is_rejoining_; }
  void note_withdrawal(int peer) { withdrawn_.insert(peer); }
  /// After a ping. Those that have answered are cleared and, with `blames_more`, the rest are
  /// blamed.
  void review_blame(bool blames_more) {
    for (const Peer& peer : liveness_.peers()) {
      if (!liveness_.is_unresponsive(peer)) {
        blamed_.erase(global_rank(peer.rank));
      } else if (blames_more) {
        blamed_.insert(global_rank(peer.rank));
      }
    }
  }

  std::vector<int> failed_ranks() const {
    std::set<int> ranks = blamed_;
    if (const auto& cause = first_cause_.in_effect())
      ranks.insert(cause->culprits.begin(), cause->culprits.end());
    for (const Peer& peer : liveness_.peers()) {
      if (is_gone(peer)) ranks.insert(global_rank(peer.rank));
    }
    return {ranks.begin(), ranks.end()};
  }

  /// Throws `PeerLost` if one of these is gone or, unlike this member, has turned to reconnecting
  /// the group after a death.
  void check_alive(const std::vector<int>& ranks) const {
    const auto dead = std::ranges::find_if(liveness_.peers(), &Peer::has_died);
    for (const Peer& peer : liveness_.peers()) {
      const bool has_turned_back =
          dead != liveness_.peers().end() && peer.is_rejoining && !is_rejoining_;
      if ((is_gone(peer) || has_turned_back) && std::ranges::count(ranks, global_rank(peer.rank)))
        throw PeerLost(liveness_.cause_of_loss(is_gone(peer) ? peer : *dead).detail);
    }
  }

  /// Throws `PeerLost` if one of these has given up the reconnection.
  void check_none_withdrew(const std::vector<int>& ranks) const {
    for (const int peer : withdrawn_) {
      if (std::ranges::count(ranks, global_rank(peer)) == 0) continue;
      throw PeerLost(liveness_.members()[peer].name(),
                     " destroyed the group while it was reconnecting");
    }
  }

 private:
  using Peer = Liveness::Peer;

  int global_rank(int peer) const { return liveness_.members()[peer].global_rank; }
  bool is_gone(const Peer& peer) const {
    // One that left in good order is missed only by a reconnection.
    return peer.has_died ||
           (is_rejoining_ && peer.state == Liveness::State::Left && !peer.is_rejoining);
  }

  const Liveness& liveness_;
  const FirstCause& first_cause_;
  bool is_rejoining_ = false;
  std::set<int> withdrawn_;
  std::set<int> blamed_;
};

}  // namespace dist_c10d
