#pragma once

#include <vector>

namespace dist_c10d::cli {

struct CoreShare {
  /// Empty if there are too few CPUs for each rank to have its own.
  std::vector<int> cpus;
  /// How many threads keep the share busy: one per physical core.
  int threads = 1;
};

/// Divides the CPUs that this process may use, keeping a core's hyperthreads, and a socket's cores,
/// together where it can.
std::vector<CoreShare> divide_cores(int ranks);

/// Confines the calling thread, and what it starts, to `cpus`. Does nothing if that is empty.
void pin_to(const std::vector<int>& cpus);

}  // namespace dist_c10d::cli
