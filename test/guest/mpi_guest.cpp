// `mpi_guest BACKEND`, on four ranks: the odd and the even ones each start from their own
// communicator, and print the sum of their ranks in MPI_COMM_WORLD. Then all four make a group,
// and leave it open past MPI_Finalize.
#include <ATen/ops/full.h>
#include <c10/util/ScopeExit.h>
#include <dist_c10d/collectives.h>
#include <dist_c10d/mpi.h>
#include <dist_c10d/setup.h>

#include <iostream>

namespace {

/// Runs `fn` while the program has a receive of its own pending, which must get its own message.
void with_pending_receive(int tag, const std::function<void()>& fn) {
  int rank = -1;
  int heard = -1;
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Irecv(&heard, 1, MPI_INT, MPI_ANY_SOURCE, tag, MPI_COMM_WORLD, &request);
  const auto finish = c10::make_scope_exit([&] {
    MPI_Status status;
    MPI_Send(&rank, 1, MPI_INT, rank, 0, MPI_COMM_WORLD);
    MPI_Wait(&request, &status);
    if (heard != rank || status.MPI_SOURCE != rank) MPI_Abort(MPI_COMM_WORLD, 1);
  });
  fn();
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string backend = argc > 1 ? argv[1] : "auto";
  int level = 0;
  MPI_Init_thread(&argc, &argv, backend == "mpi" ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &level);
  int rank = -1;
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2, -rank, &half);

  const dist_c10d::ProcessGroup world;
  with_pending_receive(0, [&] { dist_c10d::init_from_mpi(half, {.backend = backend}); });
  with_pending_receive(MPI_ANY_TAG, [&] { world.rebuild(); });
  const auto pair = dist_c10d::new_group({0, 1}, {.name = "pair"});
  const at::Tensor sum = at::full({1}, rank, at::kInt);
  dist_c10d::all_reduce(sum, dist_c10d::ReduceOp::Sum, {.group = pair});
  std::cout << c10::str(rank, " is ", world.rank(), ", sum ", sum.item<int>(), "\n") << std::flush;

  dist_c10d::destroy_process_group();
  with_pending_receive(MPI_ANY_TAG,
                       [&] { dist_c10d::init_from_mpi(MPI_COMM_WORLD, {.backend = backend}); });
  MPI_Finalize();
  dist_c10d::barrier();
  std::cout << "carried on\n";
} catch (const dist_c10d::Error& error) {
  std::cout << dist_c10d::message_of(error) + "\n";
  int has_ended = 0;
  MPI_Finalized(&has_ended);
  if (has_ended == 0) MPI_Finalize();
}
