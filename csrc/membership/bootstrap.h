#pragma once

#include <c10/util/FunctionRef.h>

#include <map>
#include <set>

#include "membership/credentials.h"
#include "membership/notice.h"
#include "membership/overlay.h"
#include "membership/roster.h"
#include "store/signed_store.h"

namespace dist_c10d {

/// Links a group's members to their neighbours, unless they are linked already: by Unix sockets on
/// one host, and by TCP between hosts. The listener is open only while the links are made, and
/// admits only those who prove that they are in the roster.
class Bootstrap {
 public:
  /// Blocks until the members have agreed on a roster. Throws `StoreError`.
  Bootstrap(const Store& store, const Credentials& credentials, int rank,
            const std::vector<int>& global_ranks, const std::string& backend, uint64_t job,
            const Deadline& deadline);

  /// Makes the links, and runs `connect`. If one living member throws, all do, with the first
  /// cause. One that dies at the very end is left for the group to find, so that no death leaves
  /// some members with a group and others without.
  std::unique_ptr<Overlay> establish(c10::function_ref<void()> connect, const Deadline& deadline);

  const Roster& roster() const { return roster_; }
  int rank() const { return rank_; }
  int size() const { return static_cast<int>(roster_.entries.size()); }
  /// The numeric address at which the other members reach this host.
  const std::string& address() const { return address_; }
  /// Until `establish` has returned it.
  Overlay& overlay() { return *overlay_; }

  /// The neighbour's next frame. Throws `PeerLost` or `StoreError`.
  std::string receive(int peer, const Deadline& deadline);
  /// Throws `PeerLost` if a neighbour has hung up.
  void check_connected() const;
  /// Every member brings a frame. Returns them all, by group rank.
  std::vector<std::string> swap(const std::string& own, const Deadline& deadline);
  /// Every member brings an objection, or an empty string. Returns the first, on all of them.
  std::string vote(const std::string& objection, const Deadline& deadline);
  /// The same, but the first objection is thrown as `Unavailable`, after `prefix`.
  void require(const std::string& objection, const char* prefix, const Deadline& deadline);

 private:
  void take_in() const;
  bool has_hung_up(int peer) const { return overlay_->state(peer) != Link::State::Open; }

  void make_links(const Deadline& deadline);
  bool is_near(int peer) const {
    return roster_.entries[peer].host_id == roster_.entries[rank_].host_id;
  }
  /// Nothing until a member on another host has published it.
  std::optional<Address> address_of(int peer) const;
  bool has_stopped_listening(int peer) const;
  Link call(int peer, const Deadline& deadline) const;
  void shake_hands(const Deadline& deadline);
  void take_answers(const Deadline& deadline);
  void admit();

  void commit(const Deadline& deadline);
  /// Leaves `cause` in the store, unless another member's is there. Returns that one.
  std::optional<Cause> give_up(const Cause& cause);
  std::string name_of(int peer) const { return roster_.entries[peer].member.name(); }
  [[noreturn]] void throw_lost(int peer) const;
  [[noreturn]] void throw_late(int peer, const Deadline& deadline) const;

  Roster roster_;
  int rank_;
  SignedStore meeting_;
  /// Open until the links are made, to show members on this host that this one is still there.
  Descriptor local_listener_;
  // These outlive an error, since nobody may see this member hang up before it has said why.
  Descriptor outward_listener_;
  std::map<int, Link> calls_;
  std::list<Link> callers_;
  std::string address_ = "127.0.0.1";
  std::unique_ptr<Overlay> overlay_ = std::make_unique<Overlay>();
  /// The neighbours that still need a link.
  std::set<int> unlinked_;
};

}  // namespace dist_c10d
