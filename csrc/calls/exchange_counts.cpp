#include "calls/exchange_counts.h"

#include <ATen/functorch/TensorWrapper.h>

#include "base/text.h"
#include "calls/call.h"
#include "calls/new_tensor.h"

namespace dist_c10d {
namespace {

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
  call.parts_of(rows, sent, "counts");
  return sent;
}

}  // namespace

ExchangeCounts exchange_counts(const at::Tensor& counts, int64_t rows, const ProcessGroup& group) {
  const c10::impl::ExcludeDispatchKeyGuard untransformed(
      c10::DispatchKeySet({c10::DispatchKey::FuncTorchDynamicLayerFrontMode,
                           c10::DispatchKey::FuncTorchDynamicLayerBackMode}));
  if (group.is_inert())
    throw InvalidArgument("exchange: this process is no member of ", quote(group.name()));
  if (is_rehearsed(group)) return {values_of(counts), values_of(counts), counts.clone()};

  Counts sent;
  at::Tensor swapped;
  collective("exchange", {.group = group}, [&](Call& call) {
    sent = checked(call, unwrapped(counts), rows);
    swapped = new_cpu_tensor({call.size()}, at::kLong);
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

}  // namespace dist_c10d
