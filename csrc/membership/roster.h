// How the members of a group find each other on a store that may hold any earlier run's keys.
//
// Group rank 0 publishes a fresh id. The others file their entries under it, so no entry that it
// reads is stale. It answers with a roster of all the entries, and a member believes only a roster
// that holds its own entry's fresh nonce.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/cores.h"
#include "base/member.h"
#include "base/waiting.h"
#include "dist_c10d/store.h"
#include "membership/channel.h"

namespace dist_c10d {

struct RosterEntry {
  uint64_t nonce = 0;
  int rank = 0;
  int size = 0;
  std::string backend;
  Member member;
  uint64_t host_id = 0;
  std::vector<int> cores;  ///< Those that it may run on.
  std::vector<CpuQuota> quotas;
  /// The job that it belongs to already, or 0.
  uint64_t job = 0;
  ChannelId channel;

  static void fields(auto& self, auto& visit) {
    visit(self.nonce, self.rank, self.size, self.backend, self.member, self.host_id, self.cores,
          self.quotas, self.job, self.channel);
  }
};

struct Roster {
  uint64_t id = 0;
  /// Admits a connection as a member's. Only those who can read the store know it.
  uint64_t secret = 0;
  /// By group rank.
  std::vector<RosterEntry> entries;
  /// Why the members cannot form a group, if they cannot.
  std::string objection;

  Members members() const;
  std::vector<uint64_t> host_ids() const;
  /// That of the members who have one, which the newcomers join. Else a new one.
  uint64_t job() const;
  bool is_on_one_host() const;
  /// Whether there are more members than cores that they may use between them.
  bool is_crowded() const;
  /// Whether more members share some cgroup's quota than it keeps running.
  bool exceeds_a_quota() const;

  static void fields(auto& self, auto& visit) {
    visit(self.id, self.secret, self.entries, self.objection);
  }
};

/// An entry for this process, with a fresh nonce.
RosterEntry make_entry(int rank, const std::vector<int>& global_ranks, const std::string& backend);

/// Blocks until all of `global_ranks` have come. Throws `StoreError`, naming who is missing or
/// what they disagree on.
Roster agree_on_roster(const Store& store, const RosterEntry& entry,
                       const std::vector<int>& global_ranks, const Deadline& deadline);

/// If this process serves the store, gives the others time to read what it has just written.
void linger_for_readers(const Store& store);

/// Deletes the roster's keys. Group rank 0 calls it once everyone is known to have read them.
void forget_roster(const Store& store, const Roster& roster);

}  // namespace dist_c10d
