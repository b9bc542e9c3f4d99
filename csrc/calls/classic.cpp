// The classic methods of a handle, in terms of the in-place calls.
#include "calls/call.h"
#include "dist_c10d/collectives.h"
#include "dist_c10d/messages.h"

namespace dist_c10d {
namespace {

CallOptions async_on(const ProcessGroup& group) { return {.group = group, .async_op = true}; }

}  // namespace

const at::Tensor& only(const Tensors& tensors) {
  if (tensors.size() != 1)
    throw InvalidArgument("expected a list of one item, not of ", tensors.size());
  return tensors[0];
}

Work ProcessGroup::broadcast(const at::Tensor& tensor, int64_t root) const {
  return dist_c10d::broadcast(tensor, group_rank(root), async_on(*this));
}

Work ProcessGroup::allreduce(const Tensors& tensors, ReduceOp op) const {
  return all_reduce_multigpu(tensors, op, async_on(*this));
}

Work ProcessGroup::allreduce_coalesced(const Tensors& tensors, ReduceOp op) const {
  return all_reduce_coalesced(tensors, op, async_on(*this));
}

Work ProcessGroup::reduce(const Tensors& tensors, ReduceOp op, int64_t root) const {
  return reduce_multigpu(tensors, group_rank(root), op, 0, async_on(*this));
}

Work ProcessGroup::allgather(const std::vector<Tensors>& output_lists,
                             const Tensors& inputs) const {
  return all_gather_multigpu(output_lists, inputs, async_on(*this));
}

Work ProcessGroup::allgather_coalesced(const std::vector<Tensors>& output_lists,
                                       const Tensors& inputs) const {
  return all_gather_coalesced(output_lists, inputs, async_on(*this));
}

// The classic interface ignores the lists of all but the root.

Work ProcessGroup::gather(const Tensors& outputs, const at::Tensor& input, int64_t root) const {
  const bool is_root = !inert_ && ProcessGroup(name_).rank() == root;
  return dist_c10d::gather(input, is_root ? outputs : Tensors(), group_rank(root), async_on(*this));
}

Work ProcessGroup::scatter(const at::Tensor& output, const Tensors& inputs, int64_t root) const {
  const bool is_root = !inert_ && ProcessGroup(name_).rank() == root;
  return dist_c10d::scatter(output, is_root ? inputs : Tensors(), group_rank(root),
                            async_on(*this));
}

Work ProcessGroup::reduce_scatter(const at::Tensor& output, const Tensors& inputs,
                                  ReduceOp op) const {
  return dist_c10d::reduce_scatter(output, inputs, op, async_on(*this));
}

Work ProcessGroup::alltoall_base(const at::Tensor& output, const at::Tensor& input,
                                 const std::vector<int64_t>& output_splits,
                                 const std::vector<int64_t>& input_splits) const {
  return all_to_all_single(output, input, output_splits, input_splits, async_on(*this));
}

Work ProcessGroup::alltoall(const Tensors& outputs, const Tensors& inputs) const {
  return all_to_all(outputs, inputs, async_on(*this));
}

Work ProcessGroup::send(const Tensors& tensors, int64_t dst, int64_t tag) const {
  return isend(only(tensors), group_rank(dst), {.group = *this, .tag = tag});
}

Work ProcessGroup::recv(const Tensors& tensors, int64_t src, int64_t tag) const {
  return irecv(only(tensors), group_rank(src), {.group = *this, .tag = tag});
}

Work ProcessGroup::recv_anysource(const Tensors& tensors, int64_t tag) const {
  return irecv(only(tensors), std::nullopt, {.group = *this, .tag = tag});
}

Work ProcessGroup::barrier() const { return dist_c10d::barrier(async_on(*this)); }

}  // namespace dist_c10d
