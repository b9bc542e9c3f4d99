// DeepSpeed's shared-memory all-reduce as a contender, under `dist-c10d launch`. peers.py compiles
// this with DeepSpeed's own source.
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "bench/sweep.h"

// DeepSpeed's.
void shm_initialize(int size, int rank, char* address, char* port);
void all_reduce_outer_loop(at::Tensor& data, size_t elements, int bytes);

namespace dist_c10d::bench {
namespace {

void sum(at::Tensor& x) { all_reduce_outer_loop(x, x.numel(), static_cast<int>(x.nbytes())); }

std::optional<Trial> prepare(const Case& job, Form form) {
  if (job.collective != Collective::AllReduce || form != Form::InPlace) return std::nullopt;
  const auto x = std::make_shared<at::Tensor>(at::empty({job.count}));
  const std::span values(x->data_ptr<float>(), job.count);
  const auto buffers =
      std::make_shared<Buffers>(Buffers{std::as_writable_bytes(values), std::as_bytes(values)});
  return Trial{
      .load = [=](const std::vector<float>& input) { std::ranges::copy(input, values.begin()); },
      .run = repeat(job, buffers, [x](int) { sum(*x); }),
      .read = [=](std::vector<float>& output) { std::ranges::copy(values, output.begin()); }};
}

int bench(const cli::Arguments& arguments) {
  Sweep sweep;
  std::string name;
  cli::Options options("Times DeepSpeed's float32 all-reduce, as dist-c10d bench times ours.");
  options.add_option("--name", name, "goes into the names of its files in /dev/shm")->required();
  add_sweep_options(options, sweep);
  options.parse_all(arguments);
  const int rank = std::stoi(std::getenv("RANK"));
  const int ranks = std::stoi(std::getenv("WORLD_SIZE"));
  shm_initialize(ranks, rank, name.data(), name.data());
  const auto largest = [=](double own) {
    at::Tensor all = at::zeros({ranks});
    const std::span values(all.data_ptr<float>(), ranks);
    values[rank] = static_cast<float>(own);
    sum(all);
    return std::ranges::max(values);
  };
  run_sweep(sweep, {"deepspeed", "cpu", "float32", sizeof(float), rank, ranks, prepare, largest});
  return 0;
}

}  // namespace
}  // namespace dist_c10d::bench

int main(int argc, char** argv) {
  return dist_c10d::cli::run_command("deepspeed_bench", {argv + 1, argv + argc},
                                     dist_c10d::bench::bench);
}
