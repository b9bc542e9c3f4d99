#include "base/cores.h"

#include <sched.h>
#include <sys/stat.h>

#include <algorithm>
#include <fstream>

#include "base/text.h"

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

}  // namespace

std::vector<int> usable_cores() {
  cpu_set_t allowed;
  const bool known = sched_getaffinity(0, sizeof(allowed), &allowed) == 0;
  std::vector<int> cores;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (!known || CPU_ISSET(core, &allowed)) cores.push_back(core);
  }
  return cores;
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
