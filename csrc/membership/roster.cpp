#include "membership/roster.h"

#include <unistd.h>

#include <algorithm>
#include <map>
#include <set>

#include "base/limits.h"
#include "base/process.h"

namespace dist_c10d {

Members Roster::members() const {
  Members members;
  for (const RosterEntry& entry : entries) members.push_back(entry.member);
  return members;
}

std::vector<uint64_t> Roster::host_ids() const {
  std::vector<uint64_t> ids;
  ids.reserve(entries.size());
  for (const RosterEntry& entry : entries) ids.push_back(entry.host_id);
  return ids;
}

uint64_t Roster::job() const {
  const auto member = std::ranges::find_if(entries, &RosterEntry::job);
  return member == entries.end() ? id : member->job;
}

bool Roster::is_on_one_host() const {
  return std::ranges::count(entries, entries.front().host_id, &RosterEntry::host_id) ==
         std::ssize(entries);
}

bool Roster::is_crowded() const {
  std::set<int> cores;
  for (const RosterEntry& entry : entries) cores.insert(entry.cores.begin(), entry.cores.end());
  return entries.size() > cores.size();
}

bool Roster::exceeds_a_quota() const {
  std::map<uint64_t, int64_t> sharers;
  for (const RosterEntry& entry : entries) {
    for (const CpuQuota& quota : entry.quotas) {
      if (++sharers[quota.cgroup] > quota.cores) return true;
    }
  }
  return false;
}

RosterEntry make_entry(int rank, const std::vector<int>& global_ranks, const std::string& backend) {
  RosterEntry entry{.nonce = random_id(),
                    .rank = rank,
                    .size = static_cast<int>(global_ranks.size()),
                    .backend = backend,
                    .member = {global_ranks[rank], getpid(), host_name()},
                    .host_id = host_id(),
                    .cores = usable_cores(),
                    .quotas = cpu_quotas()};
  // Only shared memory asks about crowding, and as many cores as members settle the question.
  entry.cores.resize(entry.size > kMaxShmSize ? 0
                                              : std::min(entry.cores.size(), global_ranks.size()));
  return entry;
}

}  // namespace dist_c10d
