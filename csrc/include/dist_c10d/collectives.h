// In-place collectives. They act on the tensors' logical values whatever their layout, write their
// outputs and nothing else, and take effect in the order they were issued on their group.
#pragma once

#include "dist_c10d/process_group.h"

namespace dist_c10d {

struct CallOptions {
  ProcessGroup group;
  /// Return at once, with a `Work` to wait for. Otherwise the returned `Work` is a finished one.
  bool async_op = false;
  Duration timeout = kDefaultTimeout;
  /// For a `Sum` of floating-point tensors: one number, by which this member's input is multiplied
  /// first. Either every member gives one, or none does.
  at::Tensor premultiplier;
  /// Lets `Avg` take integers. As on NCCL, their sum wraps, and its quotient rounds towards zero.
  bool averages_integers = false;
};

DIST_C10D_API Work barrier(const CallOptions& options = {});
/// A blocking barrier. It exists for ported programs: every timeout names all the missing ranks.
DIST_C10D_API void monitored_barrier(const ProcessGroup& group = {},
                                     Duration timeout = kDefaultTimeout);

DIST_C10D_API Work broadcast(const at::Tensor& tensor, Rank src, const CallOptions& options = {});
/// Returns the source's tensor on every rank. The others pass nothing, and need not know its shape
/// or dtype. Always blocks.
DIST_C10D_API at::Tensor share(const std::optional<at::Tensor>& tensor, Rank src,
                               const CallOptions& options = {});

/// Also takes a sparse COO tensor, with `Sum`.
DIST_C10D_API Work all_reduce(const at::Tensor& tensor, ReduceOp op = ReduceOp::Sum,
                              const CallOptions& options = {});
DIST_C10D_API Work reduce(const at::Tensor& tensor, Rank dst, ReduceOp op = ReduceOp::Sum,
                          const CallOptions& options = {});

// List forms: one tensor per member, by group rank, of any sizes. In `gather` and `scatter` only
// the root passes a list.
DIST_C10D_API Work all_gather(const Tensors& outputs, const at::Tensor& input,
                              const CallOptions& options = {});
DIST_C10D_API Work gather(const at::Tensor& input, const Tensors& outputs, Rank dst,
                          const CallOptions& options = {});
DIST_C10D_API Work scatter(const at::Tensor& output, const Tensors& inputs, Rank src,
                           const CallOptions& options = {});
DIST_C10D_API Work reduce_scatter(const at::Tensor& output, const Tensors& inputs,
                                  ReduceOp op = ReduceOp::Sum, const CallOptions& options = {});
DIST_C10D_API Work all_to_all(const Tensors& outputs, const Tensors& inputs,
                              const CallOptions& options = {});

// Single-tensor forms: the large tensor is the members' parts, concatenated or stacked.
DIST_C10D_API Work all_gather_into_tensor(const at::Tensor& output, const at::Tensor& input,
                                          const CallOptions& options = {});
DIST_C10D_API Work reduce_scatter_tensor(const at::Tensor& output, const at::Tensor& input,
                                         ReduceOp op = ReduceOp::Sum,
                                         const CallOptions& options = {});
/// Splits count rows of dimension 0; none means equal parts.
DIST_C10D_API Work all_to_all_single(const at::Tensor& output, const at::Tensor& input,
                                     const std::vector<int64_t>& output_splits = {},
                                     const std::vector<int64_t>& input_splits = {},
                                     const CallOptions& options = {});

inline Work all_gather_single(const at::Tensor& output, const at::Tensor& input,
                              const CallOptions& options = {}) {
  return all_gather_into_tensor(output, input, options);
}
inline Work reduce_scatter_single(const at::Tensor& output, const at::Tensor& input,
                                  ReduceOp op = ReduceOp::Sum, const CallOptions& options = {}) {
  return reduce_scatter_tensor(output, input, op, options);
}

// Coalesced forms: many calls for the latency of one per dtype.
DIST_C10D_API Work all_reduce_coalesced(const Tensors& tensors, ReduceOp op = ReduceOp::Sum,
                                        const CallOptions& options = {});
/// `output_lists[r][i]` gets `inputs[i]` of group rank `r`.
DIST_C10D_API Work all_gather_coalesced(const std::vector<Tensors>& output_lists,
                                        const Tensors& inputs, const CallOptions& options = {});
DIST_C10D_API Work all_gather_into_tensor_coalesced(const Tensors& outputs, const Tensors& inputs,
                                                    const CallOptions& options = {});
DIST_C10D_API Work reduce_scatter_tensor_coalesced(const Tensors& outputs, const Tensors& inputs,
                                                   ReduceOp op = ReduceOp::Sum,
                                                   const CallOptions& options = {});

// Multi-tensor forms: each member brings `k` like tensors, and tensor `i` of group rank `r` takes
// part as participant `r * k + i`.
DIST_C10D_API Work broadcast_multigpu(const Tensors& tensors, Rank src, int64_t src_tensor = 0,
                                      const CallOptions& options = {});
DIST_C10D_API Work all_reduce_multigpu(const Tensors& tensors, ReduceOp op = ReduceOp::Sum,
                                       const CallOptions& options = {});
DIST_C10D_API Work reduce_multigpu(const Tensors& tensors, Rank dst, ReduceOp op = ReduceOp::Sum,
                                   int64_t dst_tensor = 0, const CallOptions& options = {});
DIST_C10D_API Work all_gather_multigpu(const std::vector<Tensors>& output_lists,
                                       const Tensors& inputs, const CallOptions& options = {});
DIST_C10D_API Work reduce_scatter_multigpu(const Tensors& outputs,
                                           const std::vector<Tensors>& input_lists,
                                           ReduceOp op = ReduceOp::Sum,
                                           const CallOptions& options = {});

}  // namespace dist_c10d
