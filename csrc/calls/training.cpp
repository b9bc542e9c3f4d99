#include "dist_c10d/training.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include "calls/call.h"
#include "calls/packing.h"
#include "frontend/frontend.h"

namespace dist_c10d {
namespace {

/// Runs of tensors with one dtype and device, each run within the limit unless it is one tensor.
std::vector<Tensors> make_buckets(const Tensors& tensors, int64_t limit) {
  std::vector<Tensors> buckets;
  int64_t filled = 0;
  for (const at::Tensor& tensor : tensors) {
    const auto bytes = static_cast<int64_t>(tensor.nbytes());
    const bool fits = !buckets.empty() && filled + bytes <= limit &&
                      buckets.back()[0].dtype() == tensor.dtype() &&
                      buckets.back()[0].device() == tensor.device();
    if (!fits) buckets.emplace_back();
    filled = (fits ? filled : 0) + bytes;
    buckets.back().push_back(tensor);
  }
  return buckets;
}

enum Presence : uint8_t { Absent, Sparse, Dense };

/// For each parameter, the fullest form that its gradient has on any member.
at::Tensor agree_on_gradients(const Tensors& parameters, const ProcessGroup& group) {
  std::vector<uint8_t> own;
  for (const at::Tensor& parameter : parameters) {
    const at::Tensor& gradient = parameter.grad();
    own.push_back(!gradient.defined() ? Absent : gradient.is_sparse() ? Sparse : Dense);
  }
  return largest_of_all(own, group, "average_gradients", parameters[0].device());
}

}  // namespace

at::Tensor largest_of_all(at::ArrayRef<uint8_t> own, const ProcessGroup& handle,
                          const char* purpose, std::optional<c10::Device> through) {
  const auto group = Frontend::current().get(handle);
  const at::Tensor values =
      at::tensor(own, at::kByte).to(through ? *through : group->control_device());
  all_reduce(values, ReduceOp::Max, {.group = handle});
  return group->read_on_cpu(values, purpose);
}

void broadcast_parameters(const Tensors& parameters, Rank src, const BucketOptions& options) {
  const c10::NoGradGuard no_grad;
  for (const Tensors& bucket : make_buckets(parameters, options.bucket_bytes)) {
    collective("broadcast_parameters", {.group = options.group}, [&](Call& call) {
      const int root = call.root(src);
      call.rank() == root ? call.reads(bucket) : call.writes(bucket);
      const auto job = [](Stage& stage, const Tensors& bucket, int root) {
        for (const at::Tensor& tensor : bucket) stage.agree_on(tensor);
        const at::Tensor& packed = pack(stage, bucket);
        stage.broadcast(stage.write(packed), root);
        if (stage.rank() != root) unpack(stage, packed, bucket);
      };
      return call.run(job, bucket, root);
    });
  }
}

void average_gradients(const Tensors& parameters, const BucketOptions& options) {
  if (parameters.empty() || options.group.is_inert()) return;
  const c10::NoGradGuard no_grad;
  const CallOptions on_group{.group = options.group};
  const at::Tensor presence = agree_on_gradients(parameters, options.group);
  Tensors dense;
  for (size_t i = 0; i < parameters.size(); ++i) {
    const uint8_t form = presence.const_data_ptr<uint8_t>()[i];
    if (form == Absent) continue;
    at::Tensor& gradient = parameters[i].mutable_grad();
    if (!gradient.defined()) gradient = at::zeros_like(parameters[i]);
    if (form == Dense) {
      dense.push_back(gradient = gradient.to_dense());
    } else {
      if (!gradient.is_sparse()) gradient = gradient.to_sparse(1);  // As an embedding's is.
      all_reduce(gradient, ReduceOp::Sum, on_group);
      gradient.div_(options.group.size());
    }
  }
  for (const Tensors& bucket : make_buckets(dense, options.bucket_bytes)) {
    // A tensor on its own needs no packing.
    bucket.size() == 1 ? all_reduce(bucket[0], ReduceOp::Avg, on_group)
                       : all_reduce_coalesced(bucket, ReduceOp::Avg, on_group);
  }
}

}  // namespace dist_c10d
