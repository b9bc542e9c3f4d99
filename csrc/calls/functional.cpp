#include "dist_c10d/functional.h"

#include "calls/derivatives.h"
#include "calls/exchange_counts.h"
#include "calls/out_of_place.h"

namespace dist_c10d::functional {
namespace {

using at::Tensor;
using enum FunctionalKind;

Cut cut(int64_t dim, at::IntArrayRef sizes = {}) { return {dim, {sizes.begin(), sizes.end()}}; }

Tensor run(const FunctionalCall& call, const Tensor& x, const ProcessGroup& group) {
  return with_derivatives(out_of_place, call, x, group);
}

}  // namespace

Tensor all_reduce(const Tensor& x, ReduceOp op, const ProcessGroup& group) {
  return run({.kind = AllReduce, .op = op}, x, group);
}

Tensor all_gather(const Tensor& x, int64_t dim, const ProcessGroup& group, const Sizes& sizes) {
  return run({.kind = AllGather, .join = cut(dim, sizes)}, x, group);
}

Tensor reduce_scatter(const Tensor& x, ReduceOp op, int64_t dim, const ProcessGroup& group,
                      const Sizes& sizes) {
  return run({.kind = ReduceScatter, .op = op, .split = cut(dim, sizes)}, x, group);
}

Tensor broadcast(const Tensor& x, Rank src, const ProcessGroup& group) {
  return run({.kind = Broadcast, .src = src}, x, group);
}

Tensor all_to_all_single(const Tensor& x, const Sizes& output_splits, const Sizes& input_splits,
                         const ProcessGroup& group) {
  return run({.kind = AllToAll, .split = cut(0, input_splits), .join = cut(0, output_splits)}, x,
             group);
}

Tensor shard_dim_all_to_all(const Tensor& x, int64_t gather_dim, int64_t shard_dim,
                            const ProcessGroup& group) {
  return run({.kind = ShardDimAllToAll, .split = cut(shard_dim), .join = cut(gather_dim)}, x,
             group);
}

Tensor send_recv(const Tensor& x, std::optional<Rank> dst, std::optional<Rank> src,
                 const ProcessGroup& group) {
  return run({.kind = SendRecv, .src = src, .dst = dst}, x, group);
}

Exchanged exchange(const Tensor& x, const Tensor& counts, const ProcessGroup& group) {
  auto [sent, received, as_tensor] = exchange_counts(counts, x.dim() == 0 ? -1 : x.size(0), group);
  return {run({.kind = Exchange, .split = cut(0, sent), .join = cut(0, received)}, x, group),
          counts.is_cpu() ? std::move(as_tensor) : as_tensor.to(counts.device())};
}

Tensor copy_to_group(const Tensor& x, const ProcessGroup& group) {
  return run({.kind = CopyToGroup}, x, group);
}

Tensor reduce_from_group(const Tensor& x, const ProcessGroup& group) {
  return run({.kind = ReduceFromGroup}, x, group);
}

Tensor gather_from_group(const Tensor& x, int64_t dim, const ProcessGroup& group,
                         const Sizes& sizes) {
  return run({.kind = GatherFromGroup, .join = cut(dim, sizes)}, x, group);
}

}  // namespace dist_c10d::functional
