// How much of the machine's processors this process may use.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

namespace dist_c10d {

std::vector<int> usable_cores();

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

}  // namespace dist_c10d
