#include "membership/roster.h"

#include <sched.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <set>

#include "base/limits.h"
#include "base/process.h"

namespace dist_c10d {
namespace {

std::optional<CpuQuota> quota_of(const std::filesystem::path& cgroup) {
  // No limit is "max" in version 2, and -1 in version 1.
  int64_t quota = 0;
  int64_t period = 0;
  if (!(std::ifstream(cgroup / "cpu.max") >> quota >> period)) {
    std::ifstream(cgroup / "cpu.cfs_quota_us") >> quota;
    std::ifstream(cgroup / "cpu.cfs_period_us") >> period;
  }
  struct stat status{};
  if (quota <= 0 || period <= 0 || stat(cgroup.c_str(), &status) != 0) return std::nullopt;
  return CpuQuota{status.st_ino, quota / period};
}

std::vector<int> usable_cores() {
  cpu_set_t allowed;
  const bool known = sched_getaffinity(0, sizeof(allowed), &allowed) == 0;
  std::vector<int> cores;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (!known || CPU_ISSET(core, &allowed)) cores.push_back(core);
  }
  return cores;
}

}  // namespace

Members Roster::members() const {
  return c10::fmap(entries, [](const RosterEntry& entry) { return entry.member; });
}

std::vector<uint64_t> Roster::host_ids() const {
  return c10::fmap(entries, [](const RosterEntry& entry) { return entry.host_id; });
}

uint64_t Roster::job() const {
  const auto member = std::ranges::find_if(entries, &RosterEntry::job);
  return member == entries.end() ? id : member->job;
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

std::string Roster::greeting(int from, int to) const {
  return encode(from) + secret.sign("greeting", from, entries[from].nonce, to, entries[to].nonce);
}

std::optional<int> Roster::sender_of(std::string_view greeting, int to) const {
  const int from = try_decode<int>(greeting.substr(0, sizeof(uint64_t))).value_or(-1);
  if (from < 0 || from >= std::ssize(entries)) return std::nullopt;
  return Key::are_equal(greeting, this->greeting(from, to)) ? std::optional(from) : std::nullopt;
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

std::vector<CpuQuota> cpu_quotas(const std::filesystem::path& root) {
  std::vector<CpuQuota> quotas;
  std::ifstream memberships(root / "proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(memberships, id, ':') &&
                                          std::getline(memberships, controllers, ':') &&
                                          std::getline(memberships, path);) {
    const bool is_version_1 = !controllers.empty();
    if (is_version_1 && std::ranges::count(split(controllers, ','), "cpu") == 0) continue;
    // A container may see its own cgroup at the top, and nothing of the path.
    std::filesystem::path cgroup = root / "sys/fs/cgroup" / (is_version_1 ? "cpu" : "");
    if (path == "/") path.clear();
    for (const std::string_view level : split(path, '/')) {
      if (const auto quota = quota_of(cgroup /= level)) quotas.push_back(*quota);
    }
  }
  return quotas;
}

}  // namespace dist_c10d
