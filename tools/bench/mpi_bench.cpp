// An MPI library as a contender. It is compiled once for each that is installed.
#include <mpi.h>

#include <algorithm>
#include <climits>
#include <memory>
#include <new>

#include "bench/sweep.h"
#include "cli/launch/cores.h"

namespace dist_c10d::bench {
namespace {

constexpr const char* kDescription = R"(usage: mpirun --bind-to none -n N mpi_bench [OPTIONS]

Times MPI's float32 collectives on one host, as dist-c10d bench times ours.)";

/// Aligned as libtorch aligns a tensor.
std::shared_ptr<float> allocate(int64_t count) {
  constexpr std::align_val_t kAlignment{64};
  return {new (kAlignment) float[count], [](float* data) { operator delete[](data, kAlignment); }};
}

Calls calls_of(const Case& job, const std::shared_ptr<Buffers>& buffers, float* out,
               const void* in) {
  const int count = static_cast<int>(job.count);
  const int part = static_cast<int>(job.part());
  const MPI_Comm world = MPI_COMM_WORLD;
  const MPI_Datatype type = MPI_FLOAT;
  switch (job.collective) {
    case Collective::AllReduce:
      return repeat(job, buffers,
                    [=](int) { MPI_Allreduce(in, out, count, type, MPI_SUM, world); });
    case Collective::AllGather:
      return repeat(job, buffers,
                    [=](int) { MPI_Allgather(in, part, type, out, part, type, world); });
    case Collective::ReduceScatter:
      return repeat(job, buffers,
                    [=](int) { MPI_Reduce_scatter_block(in, out, part, type, MPI_SUM, world); });
    case Collective::Broadcast:
      return repeat(job, buffers, [=](int root) { MPI_Bcast(out, count, type, root, world); });
    case Collective::AllToAll:
      return repeat(job, buffers,
                    [=](int) { MPI_Alltoall(in, part, type, out, part, type, world); });
    case Collective::PingPong:
      return ping_pong(
          job, buffers, [=](int to) { MPI_Send(in, count, type, to, 0, world); },
          [=](int from) { MPI_Recv(out, count, type, from, 0, world, MPI_STATUS_IGNORE); });
    case Collective::Exchange:
      return repeat(job, buffers, [=, to = job.next(), from = job.previous()](int) {
        MPI_Sendrecv(in, count, type, to, 0, out, count, type, from, 0, world, MPI_STATUS_IGNORE);
      });
  }
  return {};
}

std::optional<Trial> prepare(const Case& job, Form form) {
  if (job.count > INT_MAX) throw cli::UsageError("MPI counts elements in an int");
  const bool in_place = form == Form::InPlace;
  if (!in_place && job.collective == Collective::Broadcast) return std::nullopt;
  if ((in_place && job.is_of_messages()) || form == Form::Functional) return std::nullopt;

  const auto output = allocate(in_place ? job.count : job.output_count());
  const auto input = in_place ? output : allocate(job.input_count());
  const int64_t input_offset =
      in_place && job.collective == Collective::AllGather ? job.rank * job.part() : 0;
  const auto buffers = std::make_shared<Buffers>(
      Buffers{std::as_writable_bytes(std::span(input.get() + input_offset, job.input_count())),
              std::as_bytes(std::span(output.get(), job.output_count()))});
  return Trial{.load =
                   [=](const std::vector<float>& values) {
                     std::fill_n(output.get(), job.output_count(), -1);
                     std::ranges::copy(values, input.get() + input_offset);
                   },
               .run = calls_of(job, buffers, output.get(), in_place ? MPI_IN_PLACE : input.get()),
               .read =
                   [=](std::vector<float>& values) {
                     std::copy_n(output.get(), values.size(), values.begin());
                   }};
}

double largest(double value) {
  MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return value;
}

int bench(const cli::Arguments& arguments) {
  Sweep sweep;
  cli::Options options(kDescription);
  add_sweep_options(options, sweep);
  options.parse_all(arguments);
  Contender mpi{.backend = MPI_FLAVOR,
                .device = "cpu",
                .dtype = "float32",
                .element_size = sizeof(float),
                .prepare = prepare,
                .largest = largest};
  MPI_Init(nullptr, nullptr);
  MPI_Comm_rank(MPI_COMM_WORLD, &mpi.rank);
  MPI_Comm_size(MPI_COMM_WORLD, &mpi.ranks);
  cli::pin_to(cli::divide_cores(mpi.ranks)[mpi.rank].cpus);  // As dist-c10d launch would.
  run_sweep(sweep, mpi);
  MPI_Finalize();
  return 0;
}

}  // namespace
}  // namespace dist_c10d::bench

int main(int argc, char** argv) {
  return dist_c10d::cli::run_command("mpi_bench", {argv + 1, argv + argc}, dist_c10d::bench::bench);
}
