// Starting MPI, and making a communicator of some of its processes.
#pragma once

#include <mpi.h>

#include <torch/csrc/distributed/c10d/Store.hpp>

namespace dist_c10d::mpi {

/// Throws unless `status` is `MPI_SUCCESS`.
void check(int status);
bool has_ended();
/// Any other call of MPI's would end the process.
void check_has_not_ended();

/// Only the members call this. They tell each other their MPI ranks through the store.
MPI_Comm make_communicator(c10d::Store& store, int rank, int size);

}  // namespace dist_c10d::mpi
