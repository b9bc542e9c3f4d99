#pragma once

#include <vector>

#include "membership/link.h"
#include "membership/roster.h"

namespace dist_c10d {

/// A group's members, each with a link to every other: Unix sockets on one host, TCP between hosts.
/// The listener is open only while the links are made, and admits only those who know its secret.
class Bootstrap {
 public:
  /// Blocks until this member has all its links. Throws `StoreError`.
  Bootstrap(const Store& store, int rank, const std::vector<int>& global_ranks,
            const std::string& backend, const Deadline& deadline);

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
  /// Every member brings an objection, or an empty string. Returns the first, on all of them.
  std::string vote(const std::string& objection, const Deadline& deadline);

  /// By group rank; this member's own is empty.
  std::vector<Link> take_links() { return std::move(links_); }

 private:
  void connect_to_lower_ranks(const std::function<Address(int)>& address_of,
                              const Deadline& deadline);
  void accept_higher_ranks(const Descriptor& listener, const Deadline& deadline);
  void admit(Link& caller);
  [[noreturn]] void throw_lost(int peer) const;

  Roster roster_;
  int rank_;
  std::string address_ = "127.0.0.1";
  std::vector<Link> links_;
};

}  // namespace dist_c10d
