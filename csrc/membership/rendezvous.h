// How the members of a group agree on a roster, on a store that anybody may write to and that may
// hold any earlier run's keys.
//
// Group rank 0 invites them to a fresh meeting, so no entry that it reads there is stale or
// replayed. It answers with a roster of all the entries, and a member believes only a roster that
// holds its own entry's fresh nonce. Both are signed, so each side has answered a challenge.
//
// The store has one place for an invitation. It may hold an earlier run's, another job's or a
// stranger's, so rank 0 posts its own again and again, and the others wait for one that is theirs.
#pragma once

#include <set>

#include "membership/invitation.h"
#include "membership/roster.h"
#include "store/signed_store.h"

namespace dist_c10d {

/// A part of the store, and a secret that signs what is written there.
struct Meeting {
  /// In the store itself.
  static constexpr const char* kInvitation = "invitation";
  // In the meeting. Entries lie under their places in the order of arrival, from 1.
  static constexpr const char* kArrivals = "arrivals";
  static constexpr const char* kRoster = "roster";
  static constexpr const char* kOutsider = "outsider";

  Meeting(const Store& store, uint64_t id, Key secret)
      : id(id), store(PrefixStore(hex(id), store), std::move(secret)) {}

  /// Nothing if somebody has spoilt the counter.
  std::optional<int64_t> count_arrivals(int more) const {
    try {
      return store.unsigned_view().add(kArrivals, more);
    } catch (const InvalidArgument&) {
      return std::nullopt;
    }
  }
  void file(const RosterEntry& entry) const {
    if (const auto place = count_arrivals(1)) store.set(std::to_string(*place), encode(entry));
  }
  /// Appends the entries filed since the last call. Returns whether there were any.
  bool collect(std::vector<RosterEntry>& arrivals) const {
    const size_t before = arrivals.size();
    while (const auto bytes = store.peek(std::to_string(arrivals.size() + 1)))
      arrivals.push_back(decode<RosterEntry>(*bytes));
    return arrivals.size() > before;
  }

  uint64_t id;
  SignedStore store;
};

/// Left for rank 0, so that it can say why a member never came. Every protocol keeps this layout.
struct Outsider {
  int protocol = kProtocol;
  std::string release;
  bool has_other_key = false;

  static void fields(auto& self, auto& visit) {
    visit(self.protocol, self.release, self.has_other_key);
  }
};

// Group rank 0's side, in leader.cpp, and everybody else's, in follower.cpp. They block until all
// of `global_ranks` have come. They throw `StoreError`, naming who is missing, what the members
// disagree on, or why this process is not admitted.

Roster lead_rendezvous(const Store& store, const Credentials& credentials, const RosterEntry& entry,
                       const std::vector<int>& global_ranks, const Deadline& deadline);
Roster follow_rendezvous(const Store& store, const Credentials& credentials,
                         const RosterEntry& entry, const std::vector<int>& global_ranks,
                         const Deadline& deadline);

/// The objection to a roster that lacks members when time is up. `present` are group ranks.
std::string name_missing(const std::vector<int>& global_ranks, const std::set<int>& present,
                         const Deadline& deadline, const std::string& remark = "");

/// If this process serves the store, gives the others time to read what it has just written.
void linger_for_readers(const Store& store);

/// Deletes the roster's keys. Group rank 0 calls it once everyone is known to have read them.
void forget_roster(const Store& store, const Roster& roster);

}  // namespace dist_c10d
