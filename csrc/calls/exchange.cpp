// An exchange is two collectives: the members swap their counts, and then their rows.
#include <ATen/functorch/TensorWrapper.h>

#include "calls/functional_call.h"
#include "dist_c10d/functional.h"

namespace dist_c10d {
namespace {

using Counts = c10::SmallVector<int64_t, 8>;

struct ExchangeCounts {
  Counts sent;
  Counts received;
  /// The same, as a tensor.
  at::Tensor received_tensor;
};

/// Under `torch.func.grad`, even a tensor of integers is a wrapper.
at::Tensor unwrapped(at::Tensor tensor) {
  while (const auto* wrapper = at::functorch::maybeGetTensorWrapper(tensor))
    tensor = wrapper->value();
  return tensor;
}

Counts values_of(const at::Tensor& counts) {
  if (!counts.is_cpu()) return values_of(counts.cpu());
  const auto values = counts.accessor<const int64_t, 1>();
  Counts sizes;
  for (int64_t i = 0; i < values.size(0); ++i) sizes.push_back(values[i]);
  return sizes;
}

Counts checked(const Call& call, const at::Tensor& counts, int64_t rows) {
  if (rows < 0) throw InvalidArgument("a tensor with no dimensions has no rows");
  if (counts.scalar_type() != at::kLong || counts.dim() != 1 || counts.size(0) != call.size()) {
    throw InvalidArgument("counts must be ", call.size(), " int64 numbers, not a ",
                          counts.scalar_type(), " tensor of shape ", counts.sizes());
  }
  Call(call.group(), "exchange", false).reads(counts);
  call.group().wait_for_collectives(counts.device());
  Counts sent = values_of(counts);
  c10::SymInt extent = rows;
  divide_among({-1, call.size()}, extent, cut(0, sent).sizes, "counts");
  return sent;
}

ExchangeCounts exchange_counts(const at::Tensor& counts, int64_t rows, const ProcessGroup& group) {
  const c10::impl::ExcludeDispatchKeyGuard untransformed(
      c10::DispatchKeySet({c10::DispatchKey::FuncTorchDynamicLayerFrontMode,
                           c10::DispatchKey::FuncTorchDynamicLayerBackMode}));
  if (group.is_inert())
    throw InvalidArgument("exchange: this process is no member of ", quote(group.name()));
  if (is_dry_run(group)) return {values_of(counts), values_of(counts), counts.clone()};

  Counts sent;
  at::Tensor swapped;
  collective("exchange", {.group = group}, [&](Call& call) {
    sent = checked(call, unwrapped(counts), rows);
    swapped = new_tensor({call.size()}, at::kLong, at::kCPU);
    std::ranges::copy(sent, swapped.mutable_data_ptr<int64_t>());
    if (const auto device = call.group().control_device(); !device.is_cpu())
      swapped = swapped.to(device);
    call.writes(swapped);
    call.reads_on_cpu();
    const auto job = [](Stage& stage, const at::Tensor& swapped) {
      stage.label("its counts");
      const Block counts = stage.update(swapped);
      stage.all_to_all(counts, counts);
      stage.synchronize();
    };
    return call.run(job, swapped);
  });
  if (!swapped.is_cpu()) swapped = swapped.cpu();
  return {std::move(sent), values_of(swapped), std::move(swapped)};
}

// A graph makes the first by itself. The output's rows get the counts sent and received.
const CallSpec& kSwapCounts = declare(
    {.name = "exchange",
     .parameters = {writes("both"), reads("counts"), {Arg::Number, "int rows"}, kGroup},
     .kind = CallKind::Step},
    [](Given a) {
      a.output()[1].copy_(exchange_counts(a.input(), a.number(), a.group()).received_tensor);
      a.output()[0].copy_(a.input());
    });

const FunctionalSpec& kSwapRows = declare({.name = "exchange",
                                           .adjoint = "exchange",
                                           .split = "counts",
                                           .join = "counts",
                                           .job = all_to_all_job});

const CallSpec& kExchange =
    declare({.name = "exchange",
             .parameters = {reads("x"), {Arg::Counts, "Tensor counts"}, kGroup},
             .result = "((Tensor, Tensor))",
             .kind = CallKind::Functional},
            [](Given a) {
              auto [rows, counts] =
                  functional::exchange(a.input(), a.get<at::Tensor>(Arg::Counts), a.group());
              return std::tuple(std::move(rows), std::move(counts));
            });

}  // namespace

functional::Exchanged functional::exchange(const at::Tensor& x, const at::Tensor& counts,
                                           const ProcessGroup& group) {
  auto [sent, received, as_tensor] = exchange_counts(counts, x.dim() == 0 ? -1 : x.size(0), group);
  return {with_derivatives({.spec = &kSwapRows, .split = cut(0, sent), .join = cut(0, received)}, x,
                           group),
          counts.is_cpu() ? std::move(as_tensor) : as_tensor.to(counts.device())};
}

}  // namespace dist_c10d
