// dist-c10d bench: this library as a contender.
#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/full.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>
#include <unistd.h>

#include <cstdio>
#include <filesystem>
#include <map>

#include "bench/sweep.h"
#include "dist_c10d/collectives.h"
#include "dist_c10d/functional.h"
#include "dist_c10d/messages.h"
#include "dist_c10d/setup.h"

namespace dist_c10d::bench {
namespace {

constexpr const char* kDescription = R"(usage: dist-c10d bench [OPTIONS]

Times all_reduce, all_gather, reduce_scatter, broadcast and all_to_all, and checks their
results. It starts ranks on this host; under dist-c10d launch, torchrun, mpirun or srun
it is one of theirs instead, which is the way to measure between hosts.

The columns are those of nccl-tests. size is that of the larger buffer. time is per call,
the median of five batches, each timed on its slowest rank. algbw is size / time, and
busbw scales that to the traffic on the busiest link. Broadcasts take turns at the root.

--collectives also takes ping_pong, a send and a recv each way between pairs of ranks,
and exchange, a send_recv round a ring.)";

const std::map<std::string, at::ScalarType> kDtypes{
    {"bfloat16", at::kBFloat16}, {"float16", at::kHalf}, {"float32", at::kFloat},
    {"float64", at::kDouble},    {"int8", at::kChar},    {"int32", at::kInt},
    {"int64", at::kLong},        {"uint8", at::kByte}};

struct Settings {
  Sweep sweep;
  int ranks = 0;
  std::string backend = "auto";
  std::string dtype = "float32";
  std::string device = "cpu";
};

Settings parse_settings(const cli::Arguments& arguments) {
  Settings settings;
  cli::Options options(kDescription);
  options.add_number("-n,--ranks", settings.ranks, 65536, "how many ranks to start (default: 2)")
      ->option_text("N");
  options
      .add_option("-b,--backend", settings.backend, "one that dist-c10d info lists (default: auto)")
      ->option_text("NAME");
  options.add_option("--dtype", settings.dtype, "such as bfloat16 or int32 (default: float32)")
      ->option_text("NAME")
      ->check(CLI::IsMember(kDtypes));
  options.add_option("--device", settings.device, "cpu, or cuda for a GPU per rank (default: cpu)")
      ->option_text("NAME")
      ->check(CLI::IsMember({"cpu", "cuda"}));
  add_sweep_options(options, settings.sweep);
  options.parse_all(arguments);
  return settings;
}

[[noreturn]] void start_ranks(int ranks, const cli::Arguments& arguments) {
  cli::Arguments launch{"launch", "-n", std::to_string(ranks), "--no-label",
                        std::filesystem::read_symlink("/proc/self/exe")};
  launch.insert(launch.end(), arguments.begin(), arguments.end());
  cli::exec_sibling("dist-c10d", launch);
}

int count_gpus() {
  // Only libtorch's CPU part is linked, so that this program runs where there is no other.
  if (!::dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_GLOBAL)) {
    throw Unavailable("--device cuda needs libtorch's CUDA part: ", ::dlerror());
  }
  const c10::DeviceIndex gpus = at::detail::getCUDAHooks().deviceCount();
  if (gpus == 0) throw Unavailable("--device cuda needs a GPU, and none was found");
  return gpus;
}

std::span<std::byte> memory_of(const at::Tensor& tensor) {
  return {static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes()};
}

/// A functional call replaces `out`.
struct Operands : Buffers {
  Operands(const at::Tensor& in, const at::Tensor& out)
      : Buffers{memory_of(in), memory_of(out)}, in(in), out(out) {}
  at::Tensor in;
  at::Tensor out;
};

Calls in_place_calls(const Case& job, const std::shared_ptr<Operands>& operands) {
  const at::Tensor in = operands->in;
  const at::Tensor out = operands->out;
  const CallOptions options;
  const MessageOptions message;
  const std::vector<int64_t> equal;
  const auto each = [&](const auto& call) { return repeat(job, operands, call); };
  switch (job.collective) {
    case Collective::AllReduce: return each([=](int) { all_reduce(out, ReduceOp::Sum, options); });
    case Collective::AllGather: return each([=](int) { all_gather_into_tensor(out, in, options); });
    case Collective::ReduceScatter:
      return each([=](int) { reduce_scatter_tensor(out, in, ReduceOp::Sum, options); });
    case Collective::Broadcast: return each([=](int root) { broadcast(out, root, options); });
    case Collective::AllToAll:
      return each([=](int) { all_to_all_single(out, in, equal, equal, options); });
    case Collective::PingPong:
      return ping_pong(
          job, operands, [=](int to) { send(in, to, message); },
          [=](int from) { recv(out, from, message); });
    case Collective::Exchange:
      return each([=, to = job.next(), from = job.previous()](int) {
        send_recv(in, to, out, from, message);
      });
  }
  return {};
}

Calls functional_calls(const Case& job, const std::shared_ptr<Operands>& operands) {
  const at::Tensor in = operands->in;
  const ProcessGroup world;
  const auto each = [&](const auto& call) {
    return repeat(job, operands, [call, &kept = *operands](int root) {
      kept.out = call(root);
      kept.output = memory_of(kept.out);
    });
  };
  switch (job.collective) {
    case Collective::AllReduce:
      return each([=](int) { return functional::all_reduce(in, ReduceOp::Sum, world); });
    case Collective::AllGather:
      return each([=](int) { return functional::all_gather(in, 0, world); });
    case Collective::ReduceScatter:
      return each([=](int) { return functional::reduce_scatter(in, ReduceOp::Sum, 0, world); });
    case Collective::Broadcast:
      return each([=](int root) { return functional::broadcast(in, root, world); });
    default: return each([=](int) { return functional::all_to_all_single(in, {}, {}, world); });
  }
}

std::optional<Trial> prepare(const Case& job, Form form, const at::TensorOptions& kind) {
  const bool has_one_tensor =
      job.collective == Collective::AllReduce || job.collective == Collective::Broadcast;
  if (form == Form::OutOfPlace ? has_one_tensor : job.is_of_messages()) return std::nullopt;
  const at::Tensor whole = form == Form::InPlace ? at::empty({job.count}, kind) : at::Tensor();
  const auto make = [&](int64_t count) {
    if (form != Form::InPlace) return at::empty({count}, kind);
    return count == job.count ? whole : whole.narrow(0, job.rank * count, count);
  };
  const auto operands =
      std::make_shared<Operands>(make(job.input_count()), make(job.output_count()));
  const Calls calls = (form == Form::Functional ? functional_calls : in_place_calls)(job, operands);

  const auto as_tensor = [](const std::vector<float>& values) {
    return at::from_blob(const_cast<float*>(values.data()), {std::ssize(values)});
  };
  return Trial{.load =
                   [=](const std::vector<float>& values) {
                     operands->out.fill_(-1);
                     operands->in.copy_(as_tensor(values));
                   },
               .run =
                   [calls, device = kind.device()](int64_t count, bool touches) {
                     calls(count, touches);
                     if (device.is_cpu()) return;
                     c10::impl::VirtualGuardImpl(device.type()).synchronizeDevice(device.index());
                   },
               .read = [=](std::vector<float>& values) { as_tensor(values).copy_(operands->out); }};
}

/// In some versions of libtorch, Gloo announces itself on standard output, where the report goes.
ProcessGroup connect_quietly(const std::string& backend) {
  const int output = ::dup(STDOUT_FILENO);
  ::dup2(STDERR_FILENO, STDOUT_FILENO);
  ProcessGroup world = init_process_group({.backend = backend});
  std::fflush(stdout);
  ::dup2(output, STDOUT_FILENO);
  ::close(output);
  return world;
}

int bench(const cli::Arguments& arguments) {
  const Settings settings = parse_settings(arguments);
  const int gpus = settings.device == "cuda" ? count_gpus() : 0;
  if (world_info().rank < 0) start_ranks(settings.ranks != 0 ? settings.ranks : 2, arguments);

  const ProcessGroup world = connect_quietly(settings.backend);
  if (settings.ranks != 0 && settings.ranks != world.size()) {
    throw cli::UsageError(
        c10::str("-n is ", settings.ranks, ", but the launcher started ", world.size()));
  }
  const c10::Device device =
      gpus == 0
          ? at::kCPU
          : c10::Device(at::kCUDA, static_cast<c10::DeviceIndex>(world_info().local_rank % gpus));
  const at::TensorOptions kind = at::dtype(kDtypes.at(settings.dtype)).device(device);

  run_sweep(settings.sweep,
            {.backend = get_backend(),
             .device = settings.device,
             .dtype = settings.dtype,
             .element_size = static_cast<int64_t>(kind.dtype().itemsize()),
             .rank = world.rank(),
             .ranks = world.size(),
             .prepare = [&](const Case& job, Form form) { return prepare(job, form, kind); },
             .largest =
                 [&](double value) {
                   const at::Tensor values = at::full({1}, value, kind.dtype(at::kDouble));
                   all_reduce(values, ReduceOp::Max);
                   return values.item<double>();
                 }});
  destroy_process_group();
  return 0;
}

}  // namespace
}  // namespace dist_c10d::bench

int main(int argc, char** argv) {
  return dist_c10d::cli::run_command("dist-c10d bench", {argv + 1, argv + argc},
                                     dist_c10d::bench::bench);
}
