// What the functional calls compute, without their gradients.
#pragma once

#include "dist_c10d/functional.h"

namespace dist_c10d::out_of_place {

using functional::Sizes;

/// `name` is the user's for the call.
at::Tensor all_reduce(const char* name, const at::Tensor& x, ReduceOp op,
                      const ProcessGroup& group);
at::Tensor all_gather(const char* name, const at::Tensor& x, int64_t dim, const ProcessGroup& group,
                      const Sizes& sizes);
at::Tensor reduce_scatter(const at::Tensor& x, ReduceOp op, int64_t dim, const ProcessGroup& group,
                          const Sizes& sizes);
at::Tensor broadcast(const at::Tensor& x, Rank src, const ProcessGroup& group);
/// The sum on `dst`, and zeros on the others.
at::Tensor sum_to(const at::Tensor& x, Rank dst, const ProcessGroup& group);
at::Tensor all_to_all_single(const at::Tensor& x, const Sizes& output_splits,
                             const Sizes& input_splits, const ProcessGroup& group);
at::Tensor shard_dim_all_to_all(const at::Tensor& x, int64_t gather_dim, int64_t shard_dim,
                                const ProcessGroup& group);

}  // namespace dist_c10d::out_of_place
