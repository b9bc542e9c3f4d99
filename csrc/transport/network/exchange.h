#pragma once

#include <vector>

#include "transport/network.h"

namespace dist_c10d {

/// Rounds in which some members each send to all the others, who need not know how much.
///
/// A round's receives are posted during the one before. Gloo sends nothing until it has heard of
/// the receive, so a round would otherwise cross the network twice.
class Exchange {
 public:
  /// `peers` are the others. None sends more than `capacity` in a round.
  Exchange(Network& network, std::vector<int> peers, size_t capacity)
      : network_(network),
        peers_(std::move(peers)),
        capacity_(capacity),
        inboxes_(std::make_unique_for_overwrite<std::byte[]>(2 * peers_.size() * capacity)),
        receives_(2 * peers_.size()),
        sends_(peers_.size()) {}

  const std::vector<int>& peers() const { return peers_; }

  /// `outgoing(peer)` gives bytes that last until the round is over.
  template <class Outgoing>
  void post(Outgoing outgoing) {
    if (++round_ == 1) post_receives(round_);
    // Before the sends, since a peer that has had its last bytes may be gone.
    post_receives(round_ + 1);
    for (size_t i = 0; i < peers_.size(); ++i) {
      network_.post(sends_[i].sending({peers_[i], Lane::Opening}, outgoing(peers_[i])));
    }
  }

  bool test() const {
    bool is_over = true;
    for (size_t i = 0; i < peers_.size(); ++i) {
      is_over &= receives_[place(round_, i)].test();
      is_over &= sends_[i].test();
    }
    return is_over;
  }

  /// What came from `peers()[i]`. It lasts until the next round.
  const std::byte* incoming(size_t i) const { return receives_[place(round_, i)].bytes.data(); }

 private:
  size_t place(uint64_t round, size_t i) const { return round % 2 * peers_.size() + i; }

  void post_receives(uint64_t round) {
    for (size_t i = 0; i < peers_.size(); ++i) {
      const size_t at = place(round, i);
      const Bytes inbox(inboxes_.get() + at * capacity_, capacity_);
      network_.post(receives_[at].receiving({peers_[i], Lane::Opening}, inbox));
    }
  }

  Network& network_;
  const std::vector<int> peers_;
  const size_t capacity_;
  uint64_t round_ = 0;
  std::unique_ptr<std::byte[]> inboxes_;
  std::vector<Transfer> receives_;
  std::vector<Transfer> sends_;
};

}  // namespace dist_c10d
