#include <ATen/ATen.h>

#include <algorithm>

#include "backend/streams.h"
#include "calls/call.h"

namespace dist_c10d {
namespace {

constexpr int64_t kMaxDimensions = 61;

/// What the others need to know to make room: the dtype, whether it is on a GPU, and the shape.
enum Field : uint8_t { Dtype, IsCuda, Dimensions, Sizes };

at::Tensor describe(const at::Tensor& tensor) {
  at::Tensor description = at::zeros({Sizes + kMaxDimensions}, at::kLong);
  if (!tensor.defined()) return description;
  if (tensor.dim() > kMaxDimensions)
    throw InvalidArgument("the tensor has more than ", kMaxDimensions, " dimensions");
  auto* fields = description.mutable_data_ptr<int64_t>();
  fields[Dtype] = static_cast<int64_t>(tensor.scalar_type());
  fields[IsCuda] = tensor.is_cuda();
  fields[Dimensions] = tensor.dim();
  std::ranges::copy(tensor.sizes(), fields + Sizes);
  return description;
}

at::Tensor make_room(const at::Tensor& description) {
  const auto* fields = description.const_data_ptr<int64_t>();
  return at::empty({fields + Sizes, static_cast<size_t>(fields[Dimensions])},
                   at::dtype(static_cast<at::ScalarType>(fields[Dtype]))
                       .device(fields[IsCuda] ? at::kCUDA : at::kCPU));
}

}  // namespace

const CallSpec& kShare =
    declare({.name = "share",
             .parameters = {{Arg::Input, "Tensor? tensor"}, kSrc, kGroup, kGroupSrc, kTimeout},
             .result = "Tensor",
             .kind = CallKind::Eager},
            [](Given a) {
              return share(a.get<std::optional<at::Tensor>>(Arg::Input), a.src(), a.options());
            });

at::Tensor share(const std::optional<at::Tensor>& tensor, Rank src, const CallOptions& options) {
  if (options.group.is_inert()) return tensor.value_or(at::empty({0}));
  if (is_dry_run(options.group)) throw Unavailable("share needs its peers, even to be traced");
  const CallOptions blocking{.group = options.group, .timeout = options.timeout};
  at::Tensor shared;
  at::Tensor description;
  // Two collectives, because the tensor may belong to another backend than its description.
  collective(kShare, blocking, [&](Call& call) {
    const int root = call.root(src);
    if (call.rank() == root) {
      if (!tensor) throw InvalidArgument("the source must pass a tensor");
      shared = *tensor;
      Call second(call.group(), "share", false);
      second.reads(shared);
      second.accept(call.group().launches_collectives(shared.device()));
    }
    const c10::Device device = call.group().control_device();
    if (!device.is_cpu()) check_not_captured(device, "a call that waits for the GPU");
    description = describe(shared).to(device);
    call.writes(description);
    const auto job = [](Stage& stage, const at::Tensor& description, int root) {
      stage.agree_on(description);  // Keeps this apart from a plain broadcast of the same size.
      stage.broadcast(stage.update(description), root);
      if (stage.rank() != root) stage.synchronize();
    };
    return call.run(job, description, root);
  });
  if (!shared.defined()) {
    embedding::keep_place("share", options.group, [&] { shared = make_room(description.cpu()); });
  }
  broadcast(shared, src, blocking);
  return shared;
}

}  // namespace dist_c10d
