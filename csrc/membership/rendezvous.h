// How the members of a group agree on a roster, on a store that anybody may write to and that may
// hold any earlier run's keys.
//
// Group rank 0 invites them to a fresh meeting, so no entry that it reads there is stale or
// replayed. It answers with a roster of all the entries, and a member believes only a roster that
// holds its own entry's fresh nonce. Both are signed, so each side has answered a challenge.
#pragma once

#include "dist_c10d/store.h"
#include "membership/credentials.h"
#include "membership/roster.h"

namespace dist_c10d {

struct Meeting;

/// Blocks until all of `global_ranks` have come. Throws `StoreError`, naming who is missing, what
/// they disagree on, or why this process is not admitted.
Roster agree_on_roster(const Store& store, const Credentials& credentials, const RosterEntry& entry,
                       const std::vector<int>& global_ranks, const Deadline& deadline);

void file_entry(const Meeting& meeting, const RosterEntry& entry);

/// If this process serves the store, gives the others time to read what it has just written.
void linger_for_readers(const Store& store);

/// Deletes the roster's keys. Group rank 0 calls it once everyone is known to have read them.
void forget_roster(const Store& store, const Roster& roster);

}  // namespace dist_c10d
