// `mpi_guest BACKEND`, on four ranks: the odd and the even ones each start from their own
// communicator, and print the sum of their ranks in MPI_COMM_WORLD. It leaves its groups open, past
// MPI_Finalize.
#include <ATen/ops/full.h>
#include <dist_c10d/collectives.h>
#include <dist_c10d/mpi.h>
#include <dist_c10d/setup.h>

#include <iostream>

int main(int argc, char** argv) try {
  const std::string backend = argc > 1 ? argv[1] : "auto";
  int level = 0;
  MPI_Init_thread(&argc, &argv, backend == "mpi" ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &level);
  int rank = -1;
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2, -rank, &half);

  const auto world = dist_c10d::init_from_mpi(half, {.backend = backend});
  world.rebuild();
  const auto pair = dist_c10d::new_group({0, 1}, {.name = "pair"});
  const at::Tensor sum = at::full({1}, rank, at::kInt);
  dist_c10d::all_reduce(sum, dist_c10d::ReduceOp::Sum, {.group = pair});
  std::cout << c10::str(rank, " is ", world.rank(), ", sum ", sum.item<int>(), "\n") << std::flush;

  MPI_Finalize();
  dist_c10d::barrier();
  std::cout << "carried on\n";
} catch (const dist_c10d::Error& error) {
  std::cout << dist_c10d::message_of(error) + "\n";
  int has_ended = 0;
  MPI_Finalized(&has_ended);
  if (has_ended == 0) MPI_Finalize();
}
