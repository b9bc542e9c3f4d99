#pragma once

#include <atomic>
#include <memory>

#include "base/mutex.h"
#include "membership/link.h"
#include "membership/topology.h"

namespace dist_c10d {

class SharedLinks;

/// By group rank, whether a member has said goodbye. Any thread may look.
using Departures = std::vector<std::atomic<bool>>;

/// Lets one member send frames to any other, over its links with its neighbours. Frames between two
/// members keep their order. One thread at a time may use it.
///
/// All groups share the process's links, each through a channel, and a link lasts as long as any
/// channel uses it.
class Overlay {
 public:
  /// Opens the channel. Throws `Unavailable`.
  Overlay();
  Overlay(const Overlay&) = delete;
  Overlay& operator=(const Overlay&) = delete;
  /// Hangs up on the channels that it has had to do with, and on any that write to it later.
  ~Overlay();

  const ChannelId& id() const { return id_; }
  /// Comes before all that follows. `ids` is by group rank.
  void introduce(const std::vector<ChannelId>& ids, Topology topology, int rank);

  const Topology& topology() const { return topology_; }
  const std::vector<int>& neighbours() const { return neighbours_; }
  int next_hop(int peer) const { return topology_.next_hop(rank_, peer); }
  const std::shared_ptr<Departures>& departures() const { return departures_; }

  /// Whether there is a link with this neighbour, and its socket passes the test.
  bool has_link(int peer, bool (*test)(const Descriptor&) = nullptr) const;
  void add_link(int peer, Link link);
  /// A link counts as silent after the longest `limit` that any group has given it.
  void tolerate_silence(Duration limit);
  /// The group exists, so both ends have each link that it added.
  void finish_linking();
  /// Makes later groups connect afresh.
  void distrust_links();

  /// Never blocks. A descriptor can go along to a member on this host.
  void send(int peer, std::string frame, int attachment = -1);
  /// Takes in what `read_links` has found, and relays what is for others. Returns whether there was
  /// anything.
  bool collect();
  /// The next of the peer's frames that have been collected.
  std::optional<std::string> take(int peer);
  /// The descriptor that came last.
  Descriptor take_attachment() { return std::move(attachment_); }
  /// Whether more can be collected from a neighbour. For the others it is always open.
  Link::State state(int peer) const { return peers_[peer].state; }

  /// Reads, and goes on writing, every link of the process.
  static void read_links();
  /// While any overlay exists, a descriptor that becomes readable when there is cause to do that.
  static int news();

 private:
  struct Peer {
    ChannelId id;
    Link::State state = Link::State::Open;
    std::list<std::string> frames;
  };

  const Synchronized<SharedLinks>& links_;
  const ChannelId id_;
  Topology topology_{std::span<const uint64_t>()};
  int rank_ = 0;
  std::vector<int> neighbours_;
  std::map<uint64_t, int> neighbours_by_link_set_;
  std::shared_ptr<Departures> departures_;
  std::vector<Peer> peers_;
  Descriptor attachment_;
};

}  // namespace dist_c10d
