#include "dist_c10d/functional.h"

#include <c10/util/accumulate.h>

#include <algorithm>

#include "calls/functional_call.h"
#include "frontend/frontend.h"

namespace dist_c10d {
namespace {

using at::Tensor;

bool are_equal(const Parts& parts) {
  return std::ranges::count(parts, parts[0]) == std::ssize(parts);
}

/// A view of `x` whose rows are its equal parts along `dim`. It takes one copy to stage, or none.
Tensor by_member(const Tensor& x, int64_t dim, int members) {
  at::DimVector sizes(x.sizes());
  at::DimVector strides(x.strides());
  sizes[dim] /= members;
  strides.insert(strides.begin(), sizes[dim] * x.stride(dim));
  sizes.insert(sizes.begin(), members);
  return x.as_strided(sizes, strides);
}

/// A tensor whose elements, in order, are one part after another. Making a view would take most of
/// a small call's time.
Tensor part_by_part(const Tensor& x, int64_t dim, int members) {
  return c10::multiply_integers(x.sizes().slice(0, dim)) == 1 ? x : by_member(x, dim, members);
}

Tensors input_parts(const Operands& o) {
  return o.x.split_with_sizes_symint(o.shapes.sent, o.shapes.split_dim);
}
Tensors output_parts(const Operands& o) {
  return o.result.split_with_sizes_symint(o.shapes.received, o.shapes.join_dim);
}

Work all_reduce_job(const Operands& o) {
  const auto job = [](Stage& stage, const Tensor& result, const Tensor& x) {
    stage.agree_on(x);
    stage.all_reduce(stage.write(result), stage.read(x));
  };
  return o.run(job, o.result, o.x);
}

Work all_gather_job(const Operands& o) {
  const auto job = [](Stage& stage, const Tensor& result, const Tensor& first, const auto& outputs,
                      const Tensor& x) {
    stage.agree_on(result);
    stage.agree_on(first);
    stage.all_gather(stage.write(outputs), stage.read(x));
  };
  if (are_equal(o.shapes.received))
    return o.run(job, o.result, o.x, part_by_part(o.result, o.shapes.join_dim, o.call.size()), o.x);
  const Tensors parts = output_parts(o);
  return o.run(job, o.result, parts[0], parts, o.x);
}

Work reduce_scatter_job(const Operands& o) {
  const auto job = [](Stage& stage, const Tensor& result, const Tensor& first, const auto& inputs,
                      const Tensor& x) {
    stage.agree_on(x);
    stage.agree_on(first);
    stage.reduce_scatter(stage.write(result), stage.read(inputs));
  };
  if (are_equal(o.shapes.sent))
    return o.run(job, o.result, o.result, part_by_part(o.x, o.shapes.split_dim, o.call.size()),
                 o.x);
  const Tensors parts = input_parts(o);
  return o.run(job, o.result, parts[0], parts, o.x);
}

Work broadcast_job(const Operands& o) {
  const auto job = [](Stage& stage, const Tensor& result, const Tensor& x, int root) {
    stage.agree_on(result);
    stage.broadcast(stage.write(result), stage.rank() == root ? stage.read(x) : Block(), root);
  };
  return o.run(job, o.result, o.x, o.call.root(o.functional.src.value_or(-1)));
}

/// The sum on the root, and zeros on the others.
Work sum_to_root_job(const Operands& o) {
  const int root = o.call.root(o.functional.dst.value_or(-1));
  if (o.call.rank() != root) o.result.zero_();
  const auto job = [](Stage& stage, const Tensor& result, const Tensor& x, int root) {
    stage.agree_on(x);
    if (stage.rank() != root) return stage.reduce(stage.read(x), root);
    const Block block = stage.write(result);
    stage.copy(block, stage.read(x));
    stage.reduce(block, root);
  };
  return o.run(job, o.result, o.x, root);
}

/// Views of the parts would take most of a small call's time.
Work all_to_all_of_rows(const Operands& o) {
  const auto job = [](Stage& stage, const Tensor& result, const Tensor& x, at::IntArrayRef received,
                      at::IntArrayRef sent) {
    const at::IntArrayRef row = x.sizes().slice(1);
    const size_t row_bytes = c10::multiply_integers(row) * x.itemsize();
    stage.agree_on(row, x.scalar_type());
    stage.all_to_all(Stage::split(stage.write(result), received, row_bytes),
                     Stage::split(stage.read(x), sent, row_bytes));
  };
  return o.run(job, o.result, o.x, c10::asIntArrayRefUnchecked(o.shapes.received),
               c10::asIntArrayRefUnchecked(o.shapes.sent));
}

Work shard_dim_all_to_all_job(const Operands& o) {
  const auto job = [](Stage& stage, const Tensor& result, const Tensor& outputs,
                      const Tensor& inputs) {
    stage.agree_on(result);
    stage.agree_on(inputs.sizes().slice(1), inputs.scalar_type());
    stage.all_to_all(stage.write(outputs), stage.read(inputs));
  };
  return o.run(job, o.result, by_member(o.result, o.shapes.join_dim, o.call.size()),
               by_member(o.x, o.shapes.split_dim, o.call.size()));
}

/// This member's part of a tensor that all have, or all of it if the call has no cut.
Tensor copy_own_part(const FunctionalCall& functional, const Tensor& x,
                     const ProcessGroup& handle) {
  // Also for a mere copy: a wrong handle should show now, and not in backward.
  const auto group = Frontend::current().get(handle);
  group->wait_for_collectives(x.device());
  if (functional.spec->split == nullptr) return x.clone();
  const Shapes shapes = functional.check(x, {group->rank(), group->size()});
  return x.split_with_sizes_symint(shapes.sent, shapes.split_dim)[group->rank()].clone();
}

Tensor pass_on(const FunctionalCall& functional, const Tensor& x, const ProcessGroup& handle) {
  const auto group = Frontend::current().get(handle);
  const auto is_self = [&](const std::optional<Rank>& peer) {
    return peer && peer->value == (peer->is_global ? group->own_global_rank() : group->rank());
  };
  const auto& [dst, src] = std::tie(functional.dst, functional.src);
  if (is_self(dst) && is_self(src)) return x.clone();  // A ring of one.
  const c10::AutoGradMode gradient_is_taken_care_of(false);
  Tensor result = new_tensor(x.sizes(), x.scalar_type(), x.device());
  const bool is_gradient = functional.batching.find(kGradientLabel) != std::string::npos;
  const MessageOptions options{handle,
                               is_gradient && group->has_own_backend(x.device()) ? INT32_MAX : 0};
  if (dst && src) {
    send_recv(x, *dst, result, *src, options);
  } else if (src) {
    recv(result, src, options);
  } else {
    result.zero_();
    if (dst) send(x, *dst, options);
  }
  return result;
}

}  // namespace

Work all_to_all_job(const Operands& o) {
  if (o.shapes.split_dim == 0) return all_to_all_of_rows(o);
  const auto job = [](Stage& stage, const Tensors& outputs, const Tensors& inputs, int64_t dim) {
    at::DimVector row(inputs[0].sizes());
    row.erase(row.begin() + dim);
    stage.agree_on(row, inputs[0].scalar_type());
    stage.all_to_all(stage.write(outputs), stage.read(inputs));
  };
  return o.run(job, output_parts(o), input_parts(o), o.shapes.split_dim);
}

namespace functional {

const Parameter kJoinSizes{Arg::JoinSizes, "int[]? sizes=None"};

const FunctionalSpec& kAllReduce = declare({.name = "all_reduce",
                                            .parameters = {kOp, kGroup},
                                            .adjoint = "all_reduce",
                                            .reduces = true,
                                            .job = all_reduce_job});

Tensor all_reduce(const Tensor& x, ReduceOp op, const ProcessGroup& group) {
  return with_derivatives({&kAllReduce, op}, x, group);
}

const FunctionalSpec& kAllGather =
    declare({.name = "all_gather",
             .parameters = {{Arg::JoinDim, "int dim=0"}, kGroup, kJoinSizes},
             .adjoint = "reduce_scatter",
             .join = "sizes",
             .job = all_gather_job});

Tensor all_gather(const Tensor& x, int64_t dim, const ProcessGroup& group, const Sizes& sizes) {
  return with_derivatives({.spec = &kAllGather, .join = cut(dim, sizes)}, x, group);
}

const FunctionalSpec& kReduceScatter =
    declare({.name = "reduce_scatter",
             .parameters = {kOp,
                            {Arg::SplitDim, "int dim=0"},
                            kGroup,
                            {Arg::SplitSizes, "int[]? sizes=None"}},
             .adjoint = "all_gather",
             .split = "sizes",
             .reduces = true,
             .job = reduce_scatter_job});

Tensor reduce_scatter(const Tensor& x, ReduceOp op, int64_t dim, const ProcessGroup& group,
                      const Sizes& sizes) {
  return with_derivatives({.spec = &kReduceScatter, .op = op, .split = cut(dim, sizes)}, x, group);
}

const FunctionalSpec& kBroadcast = declare({.name = "broadcast",
                                            .parameters = {kSrc, kGroup, kGroupSrc},
                                            .adjoint = "reduce",
                                            .job = broadcast_job});
const FunctionalSpec& kSumToRoot =
    declare({.name = "reduce", .adjoint = "broadcast", .reduces = true, .job = sum_to_root_job});

Tensor broadcast(const Tensor& x, Rank src, const ProcessGroup& group) {
  return with_derivatives({.spec = &kBroadcast, .src = src}, x, group);
}

const FunctionalSpec& kAllToAll = declare({.name = "all_to_all_single",
                                           .parameters = {kOutputSplits, kInputSplits, kGroup},
                                           .adjoint = "all_to_all_single",
                                           .split = "input_split_sizes",
                                           .join = "output_split_sizes",
                                           .job = all_to_all_job});

Tensor all_to_all_single(const Tensor& x, const Sizes& received, const Sizes& sent,
                         const ProcessGroup& group) {
  return with_derivatives({.spec = &kAllToAll, .split = cut(0, sent), .join = cut(0, received)}, x,
                          group);
}

const FunctionalSpec& kShardDimAllToAll = declare(
    {.name = "shard_dim_all_to_all",
     .parameters = {{Arg::JoinDim, "int gather_dim"}, {Arg::SplitDim, "int shard_dim"}, kGroup},
     .adjoint = "shard_dim_all_to_all",
     .split = "a tensor padded to fit",
     .join = "a tensor padded to fit",
     .job = shard_dim_all_to_all_job});

Tensor shard_dim_all_to_all(const Tensor& x, int64_t gather_dim, int64_t shard_dim,
                            const ProcessGroup& group) {
  return with_derivatives(
      {.spec = &kShardDimAllToAll, .split = cut(shard_dim), .join = cut(gather_dim)}, x, group);
}

const FunctionalSpec& kSendRecv = declare({.name = "send_recv",
                                           .parameters = {kDst, kSrc, kGroup, kGroupDst, kGroupSrc},
                                           .adjoint = "send_recv",
                                           .compute = pass_on});

Tensor send_recv(const Tensor& x, std::optional<Rank> dst, std::optional<Rank> src,
                 const ProcessGroup& group) {
  return with_derivatives({.spec = &kSendRecv, .src = src, .dst = dst}, x, group);
}

const FunctionalSpec& kCopyToGroup = declare({.name = "copy_to_group",
                                              .parameters = {kGroup},
                                              .adjoint = "reduce_from_group",
                                              .compute = copy_own_part});

Tensor copy_to_group(const Tensor& x, const ProcessGroup& group) {
  return with_derivatives({&kCopyToGroup}, x, group);
}

const FunctionalSpec& kReduceFromGroup = declare({.name = "reduce_from_group",
                                                  .parameters = {kGroup},
                                                  .adjoint = "copy_to_group",
                                                  .reduces = true,
                                                  .job = all_reduce_job});

Tensor reduce_from_group(const Tensor& x, const ProcessGroup& group) {
  return with_derivatives({&kReduceFromGroup}, x, group);
}

const FunctionalSpec& kGatherFromGroup =
    declare({.name = "gather_from_group",
             .parameters = {{Arg::JoinDim, "int dim=-1"}, kGroup, kJoinSizes},
             .adjoint = "slice_for_group",
             .join = "sizes",
             .job = all_gather_job});
const FunctionalSpec& kSliceForGroup = declare({.name = "slice_for_group",
                                                .adjoint = "gather_from_group",
                                                .split = "sizes",
                                                .compute = copy_own_part});

Tensor gather_from_group(const Tensor& x, int64_t dim, const ProcessGroup& group,
                         const Sizes& sizes) {
  return with_derivatives({.spec = &kGatherFromGroup, .join = cut(dim, sizes)}, x, group);
}

}  // namespace functional
}  // namespace dist_c10d
