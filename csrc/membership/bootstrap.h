#pragma once

#include <c10/util/FunctionRef.h>

#include <vector>

#include "membership/link.h"
#include "membership/notice.h"
#include "membership/roster.h"

namespace dist_c10d {

/// A group's members, each with a link to every other: Unix sockets on one host, TCP between hosts.
/// The listener is open only while the links are made, and admits only those who know its secret.
class Bootstrap {
 public:
  /// Blocks until the members have agreed on a roster. Throws `StoreError`.
  Bootstrap(const Store& store, int rank, const std::vector<int>& global_ranks,
            const std::string& backend, uint64_t job, const Deadline& deadline);

  /// Makes the links, runs `connect`, and returns the links by group rank. If one living member
  /// throws, all do, with the first cause. One that dies at the very end is left for the group to
  /// find, so that no death leaves some members with a group and others without.
  std::vector<Link> establish(c10::function_ref<void()> connect, const Deadline& deadline);

  const Roster& roster() const { return roster_; }
  int rank() const { return rank_; }
  int size() const { return static_cast<int>(links_.size()); }
  /// The numeric address at which the other members reach this host.
  const std::string& address() const { return address_; }
  Link& link(int peer) { return links_[peer]; }

  /// The peer's next frame. Throws `PeerLost` or `StoreError`.
  std::string receive(int peer, const Deadline& deadline);
  /// Throws `PeerLost` if a member has hung up.
  void check_connected() const;
  /// Every member brings a frame. Returns them all, by group rank.
  std::vector<std::string> swap(const std::string& own, const Deadline& deadline);
  /// Every member brings an objection, or an empty string. Returns the first, on all of them.
  std::string vote(const std::string& objection, const Deadline& deadline);

 private:
  void make_links(const Deadline& deadline);
  /// Nothing until a member on another host has published it.
  std::optional<Address> address_of(int peer) const;
  void connect_to_lower_ranks(const Deadline& deadline);
  void accept_higher_ranks(const Descriptor& outward_listener, const Deadline& deadline);
  bool has_stopped_listening(int peer) const;
  void admit(Link& caller);
  void commit(const Deadline& deadline);
  /// Leaves `cause` in the store, unless another member's is there. Returns that one.
  std::optional<Cause> give_up(const Cause& cause) const;
  std::string name_of(int peer) const { return roster_.entries[peer].member.name(); }
  [[noreturn]] void throw_lost(int peer) const;
  [[noreturn]] void throw_late(int peer, const Deadline& deadline) const;

  Roster roster_;
  int rank_;
  Store meeting_;
  /// Open until the links are made, to show members on this host that this one is still there.
  Descriptor local_listener_;
  std::string address_ = "127.0.0.1";
  std::vector<Link> links_;
};

}  // namespace dist_c10d
