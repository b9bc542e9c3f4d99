// Start-up for a program that already has a way for its processes to talk. mpi.h uses MPI's.
#pragma once

#include <functional>

#include "dist_c10d/process_group.h"

namespace dist_c10d {

/// Fills `all` with the `bytes` bytes at `own` of each process, in rank order. It throws if it
/// fails.
using AllGather = std::function<void(const void* own, void* all, size_t bytes)>;

struct StartOptions {
  /// As in `InitOptions`.
  std::string backend = "auto";
  Duration timeout = kDefaultTimeout;
  std::string group_name = "world";
};

/// Creates the default group, with no address, port or variable. Every process calls `all_gather`
/// three times, on this thread and before this returns. Rank 0 serves the group's store, on a free
/// port. A key for this one job passes through `all_gather`, and admits the members.
DIST_C10D_API ProcessGroup init_from_all_gather(int64_t rank, int64_t size,
                                                const AllGather& all_gather,
                                                const StartOptions& options = {});

}  // namespace dist_c10d
