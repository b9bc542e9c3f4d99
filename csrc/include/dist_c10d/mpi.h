// Start-up from an MPI communicator. It is all inline, so one build of the library serves any MPI.
#pragma once

#include <mpi.h>

#include "dist_c10d/all_gather_start.h"

namespace dist_c10d {

/// Creates the default group from the processes of `comm`, with their ranks in it. They all call
/// this. It uses `comm` only until it returns, and only on this thread.
inline ProcessGroup init_from_mpi(MPI_Comm comm, const StartOptions& options = {}) {
  int has_begun = 0;
  int has_ended = 0;
  MPI_Initialized(&has_begun);
  MPI_Finalized(&has_ended);
  if (has_begun == 0 || has_ended != 0)
    throw InvalidArgument("call init_from_mpi between MPI_Init and MPI_Finalize");
  if (comm == MPI_COMM_NULL) throw InvalidArgument("the communicator is MPI_COMM_NULL");
  int rank = -1;
  int size = -1;
  MPI_Comm_rank(comm, &rank);
  MPI_Comm_size(comm, &size);
  const auto all_gather = [comm](const void* own, void* all, size_t bytes) {
    const int count = static_cast<int>(bytes);
    if (MPI_Allgather(own, count, MPI_BYTE, all, count, MPI_BYTE, comm) != MPI_SUCCESS)
      throw StoreError("MPI_Allgather failed");
  };
  return init_from_all_gather(rank, size, all_gather, options);
}

}  // namespace dist_c10d
