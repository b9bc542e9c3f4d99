// One rank of `mpirun exchange_bench_FLAVOR ROWS`. Times `functional::exchange` beside the same
// exchange by hand, for ROWS rows of examples/potential's features to each other rank.
#include <ATen/ATen.h>
#include <dist_c10d/functional.h>
#include <dist_c10d/mpi.h>

#include "in_turns.h"

namespace {

constexpr int kFeatures = 8;
constexpr int kCalls = 50;

/// The sizes and then the offsets of each rank's rows, in elements.
std::vector<int> layout(const at::Tensor& counts) {
  const auto size = counts.size(0);
  std::vector<int> numbers(2 * size + 1);
  for (int64_t rank = 0; rank < size; ++rank) {
    numbers[rank] = static_cast<int>(counts.const_data_ptr<int64_t>()[rank] * kFeatures);
    numbers[size + rank + 1] = numbers[size + rank] + numbers[rank];
  }
  return numbers;
}

at::Tensor by_hand(const at::Tensor& x, const at::Tensor& counts) {
  const at::Tensor incoming = at::empty(counts.sizes(), at::kLong);
  MPI_Alltoall(counts.data_ptr(), 1, MPI_INT64_T, incoming.data_ptr(), 1, MPI_INT64_T,
               MPI_COMM_WORLD);
  const std::vector<int> sent = layout(counts);
  const std::vector<int> received = layout(incoming);
  at::Tensor rows = at::empty({received.back() / kFeatures, kFeatures}, at::kDouble);
  MPI_Alltoallv(x.data_ptr(), sent.data(), &sent[counts.size(0)], MPI_DOUBLE, rows.data_ptr(),
                received.data(), &received[counts.size(0)], MPI_DOUBLE, MPI_COMM_WORLD);
  return rows;
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  TORCH_CHECK(argc == 2, "usage: exchange_bench ROWS");
  const auto world = dist_c10d::init_from_mpi(MPI_COMM_WORLD);
  const at::Tensor counts = at::arange(world.size()).ne(world.rank()) * std::stoi(argv[1]);
  const at::Tensor x =
      at::rand({counts.sum().item<int64_t>(), kFeatures}, at::kDouble) + world.rank();

  at::Tensor ours;
  at::Tensor theirs;
  const auto repeated = [](const auto& call) {
    return [call] {
      for (int i = 0; i < kCalls; ++i) call();
    };
  };
  dist_c10d::bench::time_in_turns(
      {{"ours", repeated([&] { ours = dist_c10d::functional::exchange(x, counts).rows; })},
       {"MPI", repeated([&] { theirs = by_hand(x, counts); })}},
      101, kCalls);
  TORCH_CHECK(ours.equal(theirs), "the results differ");
  dist_c10d::destroy_process_group();
  MPI_Finalize();
}
