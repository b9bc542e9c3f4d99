#include "backend/c10d/translate.h"

#include <algorithm>
#include <map>

#include "backend/block_view.h"
#include "backend/c10d/operands.h"

// The older names of c10d's methods are those that every supported libtorch has.
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

namespace dist_c10d {
namespace {

void finish(const c10::intrusive_ptr<c10d::Work>& work) {
  if (work) work->wait();
}

bool all_equal(const Blocks& blocks) {
  return std::ranges::count(blocks, blocks[0].size(), &Block::size) == std::ssize(blocks);
}

Tensors flat_views(const Blocks& blocks) {
  return c10::fmap(blocks, [](const Block& block) { return flat(movable_view(block)); });
}

class Translation {
 public:
  Translation(c10d::ProcessGroup& group, const Collective& call, int rank, const Capabilities& can)
      : group_(group), call_(call), operands_(call), rank_(rank), can_(can) {}

  void run() {
    switch (call_.primitive) {
      case Primitive::Refusal: return;
      case Primitive::Barrier: return barrier();
      case Primitive::Broadcast: return broadcast();
      case Primitive::AllGather: return all_gather();
      // Only the root knows whether these two are even, which c10d's own forms need.
      case Primitive::Gather:
      case Primitive::Scatter: return can_.coalescing ? as_messages() : packed_all_to_all();
      case Primitive::AllToAll: return can_.uneven_lists ? all_to_all() : packed_all_to_all();
      case Primitive::AllReduce: return all_reduce();
      case Primitive::Reduce: return reduce(call_.sends[call_.root], call_.root);
      case Primitive::ReduceScatter: return reduce_scatter();
    }
  }

  /// With others of the same primitive and dtype. Gathers and scatters are of whole tensors.
  void run_coalesced(const std::vector<const Collective*>& calls) {
    Tensors outputs;
    Tensors inputs;
    for (const Collective* call : calls) {
      const Block& send = call->sends[rank_];
      const Block& receive = call->receives[rank_];
      if (call_.primitive == Primitive::AllReduce) {
        outputs.push_back(operands_.accumulator(send, receive));
      } else if (call_.primitive == Primitive::AllGather) {
        outputs.push_back(flat(movable_view(joined(call->receives).value())));
        inputs.push_back(flat(movable_view(send)));
      } else {
        outputs.push_back(flat(operands_.of(receive)));
        inputs.push_back(flat(operands_.of(joined(call->sends).value())));
      }
    }
    if (call_.primitive == Primitive::AllGather) {
      return finish(group_.allgather_into_tensor_coalesced(outputs, inputs,
                                                           options<c10d::AllgatherOptions>()));
    }
    finish(call_.primitive == Primitive::AllReduce
               ? group_.allreduce_coalesced(outputs, options<c10d::AllreduceCoalescedOptions>())
               : group_.reduce_scatter_tensor_coalesced(outputs, inputs,
                                                        options<c10d::ReduceScatterOptions>()));
    for (size_t i = 0; i < calls.size(); ++i)
      operands_.store(outputs[i], calls[i]->receives[rank_]);
  }

 private:
  template <class Options>
  Options options(int root = 0) const {
    Options options;
    // On a stream, the group's watch keeps the only deadline.
    options.timeout = can_.streams ? c10d::kUnsetTimeout : call_.timeout;
    options.asyncOp = !can_.streams;
    if constexpr (requires { options.reduceOp; }) options.reduceOp = operands_.op();
    if constexpr (requires { options.rootRank; }) options.rootRank = root;
    return options;
  }

  void barrier() {
    if (!can_.streams) return finish(group_.barrier(options<c10d::BarrierOptions>()));
    // NCCL's own barrier guesses a device, and blocks the CPU where nothing can interrupt it.
    Tensors token = {at::empty({1}, at::device(at::kCUDA).dtype(at::kByte))};
    finish(group_.allreduce(token, options<c10d::AllreduceOptions>()));
  }

  void broadcast() {
    const Block& input = call_.sends[rank_];
    const Block& output = call_.receives[call_.root];
    if (rank_ == call_.root && !input.is(output)) movable_view(output).copy_(movable_view(input));
    broadcast(output, call_.root);
  }

  void broadcast(const Block& block, int root) {
    Tensors tensors = {movable_view(block)};
    finish(group_.broadcast(tensors, options<c10d::BroadcastOptions>(root)));
  }

  void all_gather() {
    const bool is_even = all_equal(call_.receives);
    Tensors inputs = {movable_view(call_.sends[rank_])};
    if (const auto whole = joined(call_.receives); whole && is_even && can_.whole_tensors) {
      at::Tensor output = flat(movable_view(*whole));
      inputs[0] = flat(inputs[0]);
      return finish(group_._allgather_base(output, inputs[0], options<c10d::AllgatherOptions>()));
    }
    std::vector<Tensors> outputs = {flat_views(call_.receives)};
    if (is_even) {
      for (at::Tensor& output : outputs[0]) output = output.view_as(inputs[0]);
      finish(group_.allgather(outputs, inputs, options<c10d::AllgatherOptions>()));
    } else if (can_.uneven_lists) {
      inputs[0] = flat(inputs[0]);
      finish(group_.allgather(outputs, inputs, options<c10d::AllgatherOptions>()));
    } else {
      outputs[0][rank_].copy_(flat(inputs[0]));
      for (int root = 0; root < std::ssize(call_.receives); ++root) {
        if (call_.receives[root].size() != 0) broadcast(call_.receives[root], root);
      }
    }
  }

  void as_messages() {
    const auto is_moved = [&](const Blocks& blocks, int peer) {
      return blocks[peer].tensor != nullptr && (peer != rank_ || blocks[peer].size() == 0 ||
                                                !call_.sends[peer].is(call_.receives[peer]));
    };
    if (std::ssize(call_.sends) == 1 && !is_moved(call_.sends, 0)) return;
    coalesced(group_, [&] {
      for (int peer = 0; peer < std::ssize(call_.sends); ++peer) {
        if (is_moved(call_.sends, peer)) {
          Tensors outgoing = {movable_view(call_.sends[peer])};
          group_.send(outgoing, peer, 0);
        }
        if (is_moved(call_.receives, peer)) {
          Tensors incoming = {movable_view(call_.receives[peer])};
          group_.recv(incoming, peer, 0);
        }
      }
    });
  }

  void all_to_all() {
    Tensors outputs = flat_views(call_.receives);
    Tensors inputs = flat_views(call_.sends);
    finish(group_.alltoall(outputs, inputs, options<c10d::AllToAllOptions>()));
  }

  /// Blocks as the one tensor and the splits that c10d's all-to-all takes.
  struct Packed {
    at::Tensor whole;
    std::vector<int64_t> splits;
    bool is_copy = false;
  };

  Packed pack(const Blocks& blocks) const {
    const at::Tensor like = movable_view(call_.any_block());
    Packed packed;
    for (const Block& block : blocks)
      packed.splits.push_back(std::ssize(block.bytes) / like.element_size());
    const auto whole = joined(blocks);
    packed.is_copy = !whole;
    packed.whole =
        whole ? flat(movable_view(*whole)) : like.new_empty({c10::sum_integers(packed.splits)});
    return packed;
  }

  void packed_all_to_all() {
    Packed input = pack(call_.sends);
    Packed output = pack(call_.receives);
    const auto for_each_part = [](const Packed& packed, const Blocks& blocks, auto copy) {
      if (!packed.is_copy) return;
      const Tensors parts = packed.whole.split_with_sizes(packed.splits);
      for (size_t i = 0; i < blocks.size(); ++i) {
        if (blocks[i].size() != 0) copy(parts[i], flat(movable_view(blocks[i])));
      }
    };
    for_each_part(input, call_.sends,
                  [](const auto& part, const auto& block) { part.copy_(block); });
    finish(group_.alltoall_base(output.whole, input.whole, output.splits, input.splits,
                                options<c10d::AllToAllOptions>()));
    for_each_part(output, call_.receives,
                  [](const auto& part, const auto& block) { block.copy_(part); });
  }

  void all_reduce() {
    const Block& output = call_.receives[rank_];
    Tensors tensors = {operands_.accumulator(call_.sends[rank_], output)};
    finish(group_.allreduce(tensors, options<c10d::AllreduceOptions>()));
    operands_.store(tensors[0], output);
  }

  void reduce(const Block& input, int root) {
    const Block output = root == rank_ ? call_.receives[rank_] : Block();
    Tensors tensors = {root != rank_ && can_.read_only_inputs
                           ? operands_.of(input)
                           : operands_.accumulator(input, output)};
    try {
      finish(group_.reduce(tensors, options<c10d::ReduceOptions>(root)));
    } catch (const c10::Error&) {
      // A Python subclass that has no reduce. In older versions of torch, none can have one.
      if (group_.hasBackends()) throw;
      finish(group_.allreduce(tensors, options<c10d::AllreduceOptions>()));
    }
    operands_.store(tensors[0], output);
  }

  void reduce_scatter() {
    const bool is_even = all_equal(call_.sends);
    if (!is_even && !can_.uneven_lists) {
      for (int root = 0; root < std::ssize(call_.sends); ++root) {
        if (call_.sends[root].size() != 0) reduce(call_.sends[root], root);
      }
      return;
    }
    Tensors outputs = {flat(operands_.of(call_.receives[rank_]))};
    if (const auto whole = joined(call_.sends); whole && is_even && can_.whole_tensors) {
      at::Tensor input = flat(operands_.of(*whole));
      finish(group_._reduce_scatter_base(outputs[0], input, options<c10d::ReduceScatterOptions>()));
    } else {
      std::vector<Tensors> inputs(1);
      for (const Block& block : call_.sends) inputs[0].push_back(flat(operands_.of(block)));
      finish(group_.reduce_scatter(outputs, inputs, options<c10d::ReduceScatterOptions>()));
    }
    operands_.store(outputs[0], call_.receives[rank_]);
  }

  c10d::ProcessGroup& group_;
  const Collective& call_;
  const Operands operands_;
  const int rank_;
  const Capabilities& can_;
};

}  // namespace

void coalesced(c10d::ProcessGroup& group, c10::function_ref<void()> start) {
  group.startCoalescing(at::kCUDA);
  try {
    start();
  } catch (const std::exception&) {
    // NCCL's group belongs to the thread. Left open, it would swallow the calls of later groups.
    group.endCoalescing(at::kCUDA);
    throw;
  }
  finish(group.endCoalescing(at::kCUDA));
}

void run_on_c10d(c10d::ProcessGroup& group, c10::ArrayRef<Collective> calls, int rank,
                 const Capabilities& can) {
  if (calls.size() == 1) return Translation(group, calls[0], rank, can).run();
  std::map<at::ScalarType, std::vector<const Collective*>> by_dtype;
  for (const Collective& call : calls) by_dtype[call.dtype].push_back(&call);
  for (const auto& [dtype, alike] : by_dtype) {
    Translation(group, *alike[0], rank, can).run_coalesced(alike);
  }
}

}  // namespace dist_c10d
