#pragma once

#include <atomic>
#include <memory>

#include "membership/channel.h"
#include "membership/topology.h"

namespace dist_c10d {

/// By group rank, whether a member has said goodbye. Any thread may look.
using Departures = std::vector<std::atomic<bool>>;

/// Lets one member send frames to any other, over its links with its neighbours. Frames between two
/// members keep their order. One thread at a time may use it.
class Overlay {
 public:
  /// A frame on its way, perhaps through a relay.
  struct Routed {
    int origin = 0;
    int target = 0;
    std::string frame;

    static void fields(auto& self, auto& visit) { visit(self.origin, self.target, self.frame); }
  };

  /// `ids` is by group rank.
  Overlay(std::unique_ptr<Channel> channel, const std::vector<ChannelId>& ids, Topology topology,
          int rank);

  const Topology& topology() const { return topology_; }
  const std::vector<int>& neighbours() const { return neighbours_; }
  int next_hop(int peer) const { return topology_.next_hop(rank_, peer); }
  Channel& channel() const { return *channel_; }
  const ChannelId& id_of(int peer) const { return peers_[peer].id; }
  const std::shared_ptr<Departures>& departures() const { return departures_; }

  /// Never blocks. A descriptor can go along to a member on this host.
  void send(int peer, std::string frame, int attachment = -1);
  /// Takes in what `Channel::read_links` has found, and relays what is for others. Returns whether
  /// there was anything.
  bool collect();
  /// The next of the peer's frames that have been collected.
  std::optional<std::string> take(int peer);
  /// The descriptor that came last.
  Descriptor take_attachment() { return std::move(attachment_); }
  /// Whether more can be collected from a neighbour. For the others it is always open.
  Link::State state(int peer) const { return peers_[peer].state; }

 private:
  struct Peer {
    ChannelId id;
    Link::State state = Link::State::Open;
    std::list<std::string> frames;
  };

  void accept(int neighbour, Channel::Arrival& arrival);

  const std::unique_ptr<Channel> channel_;
  const Topology topology_;
  const int rank_;
  const std::vector<int> neighbours_;
  const std::shared_ptr<Departures> departures_;
  std::map<uint64_t, int> neighbours_by_link_set_;
  std::vector<Peer> peers_;
  Descriptor attachment_;
};

}  // namespace dist_c10d
