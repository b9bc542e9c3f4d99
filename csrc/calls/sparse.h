#pragma once

#include "calls/call.h"

namespace dist_c10d {

/// The body of `all_reduce` for a sparse COO tensor. The result is coalesced.
Work all_reduce_sparse(Call& call, const at::Tensor& tensor, ReduceOp op);

}  // namespace dist_c10d
