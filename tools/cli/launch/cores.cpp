#include "cli/launch/cores.h"

#include <sched.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <map>
#include <string>

#include "cli/launch/descriptor.h"

namespace dist_c10d::cli {
namespace {

/// The CPUs that are hyperthreads of one core.
using Core = std::vector<int>;

/// One cpu_set_t holds 1024 CPUs, and kernels are built for up to 8192.
using CpuMask = std::array<cpu_set_t, 8>;

/// The first number in one of the CPU's topology files, which sandboxes may hide.
int read_topology(int cpu, const std::string& name, int fallback) {
  std::ifstream file("/sys/devices/system/cpu/cpu" + std::to_string(cpu) + "/topology/" + name);
  int number = 0;
  return file >> number ? number : fallback;
}

std::vector<Core> usable_cores() {
  CpuMask mask{};
  checked(::sched_getaffinity(0, sizeof mask, mask.data()), "cannot read the CPU affinity");
  std::map<std::pair<int, int>, Core> by_position;
  for (int cpu = 0; cpu < CPU_SETSIZE * std::ssize(mask); ++cpu) {
    if (!CPU_ISSET_S(cpu, sizeof mask, mask.data())) continue;
    const int socket = read_topology(cpu, "physical_package_id", 0);
    by_position[{socket, read_topology(cpu, "thread_siblings_list", cpu)}].push_back(cpu);
  }
  std::vector<Core> cores;
  cores.reserve(by_position.size());
  for (auto& [position, core] : by_position) cores.push_back(std::move(core));
  return cores;
}

std::vector<Core> split_into_hyperthreads(const std::vector<Core>& cores) {
  std::vector<Core> hyperthreads;
  for (const Core& core : cores) {
    for (const int cpu : core) hyperthreads.push_back({cpu});
  }
  return hyperthreads;
}

}  // namespace

std::vector<CoreShare> divide_cores(int ranks) {
  std::vector<CoreShare> shares(ranks);
  std::vector<Core> cores = usable_cores();
  if (std::ssize(cores) < ranks) cores = split_into_hyperthreads(cores);
  const int count = static_cast<int>(cores.size());
  if (count < ranks) return shares;

  for (int rank = 0; rank < ranks; ++rank) {
    CoreShare& share = shares[rank];
    // Ranks move in step, so one with a spare core gains nothing from another thread.
    share.threads = count / ranks;
    for (int core = rank * count / ranks; core < (rank + 1) * count / ranks; ++core) {
      std::ranges::copy(cores[core], std::back_inserter(share.cpus));
    }
  }
  return shares;
}

void pin_to(const std::vector<int>& cpus) {
  if (cpus.empty()) return;
  CpuMask mask{};
  for (const int cpu : cpus) CPU_SET_S(cpu, sizeof mask, mask.data());
  checked(::sched_setaffinity(0, sizeof mask, mask.data()), "cannot set the CPU affinity");
}

}  // namespace dist_c10d::cli
