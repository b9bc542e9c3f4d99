// Who the members of a group are. rendezvous.h has how they agree on that.
#pragma once

#include <filesystem>

#include "base/key.h"
#include "base/member.h"
#include "membership/link.h"

namespace dist_c10d {

/// A cgroup's limit on processor time.
struct CpuQuota {
  /// Equal for the processes of a host that share the quota.
  uint64_t cgroup = 0;
  /// How many threads it lets run all the time.
  int64_t cores = 0;

  static void fields(auto& self, auto& visit) { visit(self.cgroup, self.cores); }
};

/// Those of this process's cgroup and of its ancestors, in either version of cgroups.
std::vector<CpuQuota> cpu_quotas(const std::filesystem::path& root = "/");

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
  /// By group rank.
  std::vector<RosterEntry> entries;
  /// Why the members cannot form a group, if they cannot.
  std::string objection;
  /// The meeting's. Each member knows it already, so it is no part of the record.
  Key secret;

  Members members() const;
  std::vector<uint64_t> host_ids() const;
  /// That of the members who have one, which the newcomers join. Else a new one.
  uint64_t job() const;
  /// Whether there are more members than cores that they may use between them.
  bool is_crowded() const;
  /// Whether more members share some cgroup's quota than it keeps running.
  bool exceeds_a_quota() const;

  /// What the member `from` says first on a new link: its rank, and a signature of both ends' fresh
  /// nonces. It is of no use in another meeting, between other members, or in the other direction.
  std::string greeting(int from, int to) const;
  static constexpr size_t kGreetingBytes = sizeof(uint64_t) + Key::kBytes;
  /// The member that has made this greeting for `to`, if one has.
  std::optional<int> sender_of(std::string_view greeting, int to) const;

  static void fields(auto& self, auto& visit) { visit(self.id, self.entries, self.objection); }
};

/// An entry for this process, with a fresh nonce.
RosterEntry make_entry(int rank, const std::vector<int>& global_ranks, const std::string& backend);

}  // namespace dist_c10d
