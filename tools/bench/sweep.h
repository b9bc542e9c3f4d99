// Measuring collectives over a range of sizes, and printing the results.
#pragma once

#include "bench/contender.h"
#include "cli/options.h"

namespace dist_c10d::bench {

struct Sweep {
  std::vector<Collective> collectives{Collective::AllReduce, Collective::AllGather,
                                      Collective::ReduceScatter, Collective::Broadcast,
                                      Collective::AllToAll};
  std::vector<int64_t> sizes{8,         64,      512,     4 << 10,  64 << 10,
                             256 << 10, 1 << 20, 4 << 20, 16 << 20, 64 << 20};
  double seconds = 0.05;
  bool touches = false;
  bool json = false;
  /// If this is set, the rest but `seconds` is not used. See turns.h.
  std::string turns_folder;
};

/// Adds the options that fill in `sweep`.
void add_sweep_options(cli::Options& options, Sweep& sweep);

/// Every rank calls this, and rank 0 prints. Throws at the end if any result was wrong.
void run_sweep(const Sweep& sweep, const Contender& contender);

}  // namespace dist_c10d::bench
