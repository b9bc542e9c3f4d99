// Blocking collectives that return a new tensor. Backward is the adjoint across ranks; of the
// reductions, `Sum` and `Avg` have one.
#pragma once

#include "dist_c10d/process_group.h"

namespace dist_c10d::functional {

/// One extent per member, by group rank. Empty means that all are equal.
using Sizes = std::vector<int64_t>;

DIST_C10D_API at::Tensor all_reduce(const at::Tensor& x, ReduceOp op = ReduceOp::Sum,
                                    const ProcessGroup& group = {});
/// Concatenates the members' tensors along `dim`.
DIST_C10D_API at::Tensor all_gather(const at::Tensor& x, int64_t dim = 0,
                                    const ProcessGroup& group = {}, const Sizes& sizes = {});
/// Reduces, and returns this member's part along `dim`.
DIST_C10D_API at::Tensor reduce_scatter(const at::Tensor& x, ReduceOp op = ReduceOp::Sum,
                                        int64_t dim = 0, const ProcessGroup& group = {},
                                        const Sizes& sizes = {});
DIST_C10D_API at::Tensor broadcast(const at::Tensor& x, Rank src, const ProcessGroup& group = {});
DIST_C10D_API at::Tensor all_to_all_single(const at::Tensor& x, const Sizes& output_splits = {},
                                           const Sizes& input_splits = {},
                                           const ProcessGroup& group = {});
/// Turns a tensor that is sharded along `gather_dim` into one sharded along `shard_dim`.
DIST_C10D_API at::Tensor shard_dim_all_to_all(const at::Tensor& x, int64_t gather_dim,
                                              int64_t shard_dim, const ProcessGroup& group = {});

/// Sends `x` to `dst`, and returns what `src` sent, which has the same shape. With no `src`,
/// returns zeros. The gradient goes the other way, so both ends must run backward through the call.
DIST_C10D_API at::Tensor send_recv(const at::Tensor& x, std::optional<Rank> dst,
                                   std::optional<Rank> src, const ProcessGroup& group = {});

struct Exchanged {
  /// In group rank order.
  at::Tensor rows;
  /// How many came from each member.
  at::Tensor counts;
};

/// Sends `counts[i]` consecutive rows of `x` to group rank `i`. `counts` is an int64 tensor.
DIST_C10D_API Exchanged exchange(const at::Tensor& x, const at::Tensor& counts,
                                 const ProcessGroup& group = {});

// For tensor parallelism, where every member computes the same loss.

/// Copies; sums in backward.
DIST_C10D_API at::Tensor copy_to_group(const at::Tensor& x, const ProcessGroup& group = {});
/// Sums; the identity in backward.
DIST_C10D_API at::Tensor reduce_from_group(const at::Tensor& x, const ProcessGroup& group = {});
/// Gathers; slices in backward.
DIST_C10D_API at::Tensor gather_from_group(const at::Tensor& x, int64_t dim = -1,
                                           const ProcessGroup& group = {}, const Sizes& sizes = {});

}  // namespace dist_c10d::functional
