#include "dist_c10d/backend/adapter/translate.h"

#include <algorithm>
#include <array>

#include "dist_c10d/backend/block_view.h"

// The older names of c10d's methods are those that every supported libtorch has.
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

namespace dist_c10d {
namespace {

bool is_common(at::ScalarType dtype) {
  constexpr std::array kCommon = {at::kByte, at::kChar,     at::kInt,   at::kLong,
                                  at::kHalf, at::kBFloat16, at::kFloat, at::kDouble};
  return std::ranges::count(kCommon, dtype) != 0;
}

at::Tensor flat(const at::Tensor& dense) { return dense.as_strided({dense.numel()}, {1}); }

bool all_equal(const Blocks& blocks) {
  return std::ranges::count(blocks, blocks[0].size(), &Block::size) == std::ssize(blocks);
}

/// The blocks as one, if they follow each other in one tensor.
std::optional<Block> joined(const Blocks& blocks) {
  Block whole;
  for (const Block& block : blocks) {
    if (block.tensor == nullptr) continue;
    if (whole.tensor == nullptr) whole = {block.tensor, block.bytes.first(0)};
    if (block.tensor != whole.tensor || block.bytes.data() != whole.bytes.data() + whole.size()) {
      return std::nullopt;
    }
    whole.bytes = {whole.bytes.data(), whole.size() + block.size()};
  }
  return whole.tensor != nullptr ? std::optional(whole) : std::nullopt;
}

class Translation {
 public:
  Translation(c10d::ProcessGroup& group, const Collective& call, int rank, bool is_nccl)
      : group_(group), call_(call), rank_(rank), is_nccl_(is_nccl) {}

  void run() {
    const Block& own_send = call_.sends[rank_];
    const Block& own_receive = call_.receives[rank_];
    switch (call_.primitive) {
      case Primitive::Refusal: return;
      case Primitive::Barrier: return barrier();
      case Primitive::Broadcast: return broadcast(call_.receives[call_.root], call_.root);
      case Primitive::AllGather: return all_gather();
      // Only the root knows whether these two are even, which c10d's own forms need.
      case Primitive::Gather:
      case Primitive::Scatter:
      case Primitive::AllToAll: return all_to_all();
      case Primitive::AllReduce: return all_reduce(own_send, own_receive);
      case Primitive::Reduce: return reduce(call_.sends[call_.root], call_.root);
      case Primitive::ReduceScatter: return reduce_scatter();
    }
  }

 private:
  static void finish(const c10::intrusive_ptr<c10d::Work>& work) {
    if (work) work->wait();
  }

  void barrier() {
    if (!is_nccl_) return finish(group_.barrier({.timeout = call_.timeout}));
    // NCCL's own barrier guesses a device. This one takes the current device.
    Tensors token = {at::zeros({1}, at::kCUDA)};
    finish(group_.allreduce(token, {.timeout = call_.timeout}));
    token[0].item();
  }

  void broadcast(const Block& block, int root) {
    Tensors tensors = {movable_view(block)};
    finish(group_.broadcast(tensors, {.rootRank = root, .timeout = call_.timeout}));
  }

  void all_gather() {
    const Block& input = call_.sends[rank_];
    if (!all_equal(call_.receives)) {
      flat(movable_view(call_.receives[rank_])).copy_(flat(movable_view(input)));
      for (int root = 0; root < std::ssize(call_.receives); ++root) {
        if (call_.receives[root].size() != 0) broadcast(call_.receives[root], root);
      }
      return;
    }
    Tensors inputs = {movable_view(input)};
    if (const auto whole = joined(call_.receives); whole && is_nccl_) {
      at::Tensor output = movable_view(*whole);
      return finish(group_._allgather_base(output, inputs[0], {.timeout = call_.timeout}));
    }
    std::vector<Tensors> outputs(1);
    for (const Block& block : call_.receives)
      outputs[0].push_back(movable_view(block).view_as(inputs[0]));
    finish(group_.allgather(outputs, inputs, {.timeout = call_.timeout}));
  }

  /// Blocks as the one tensor and the splits that c10d's all-to-all takes.
  struct Packed {
    at::Tensor whole;
    std::vector<int64_t> splits;
    bool is_copy = false;
  };

  Packed pack(const Blocks& blocks) const {
    const at::Tensor like = movable_view(any_block());
    Packed packed;
    for (const Block& block : blocks)
      packed.splits.push_back(std::ssize(block.bytes) / like.element_size());
    const auto whole = joined(blocks);
    packed.is_copy = !whole;
    packed.whole =
        whole ? flat(movable_view(*whole)) : like.new_empty({c10::sum_integers(packed.splits)});
    return packed;
  }

  const Block& any_block() const {
    return call_.sends[call_.root].tensor ? call_.sends[call_.root] : call_.receives[call_.root];
  }

  void all_to_all() {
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
                                {.timeout = call_.timeout}));
    for_each_part(output, call_.receives,
                  [](const auto& part, const auto& block) { block.copy_(part); });
  }

  /// The block as numbers that c10d can combine, with the same result. It may be a copy.
  at::Tensor operand(const Block& block) const {
    const at::Tensor view = view_of(block);
    if (view.is_complex()) return at::view_as_real(view);
    if (call_.dtype == at::kBool) return flat(view).view(at::kByte);
    if (call_.dtype == at::kShort || call_.dtype == at::kUInt16) return view.to(at::kInt);
    if (call_.dtype == at::kUInt32) return view.to(at::kLong);
    if (call_.dtype == at::kUInt64) {
      // As int64 it wraps alike, and with its top bit flipped it compares alike.
      const at::Tensor bits = flat(view).view(at::kLong);
      return compares_uint64() ? bits.bitwise_xor(INT64_MIN) : bits;
    }
    return c10::isFloat8Type(call_.dtype) ? view.to(at::kFloat) : view;
  }

  void store(const at::Tensor& result, const Block& block) const {
    if (block.size() == 0 || result.const_data_ptr() == block.bytes.data()) return;
    if (compares_uint64()) result.bitwise_xor_(INT64_MIN);
    const at::Tensor target = flat(view_of(block));
    const bool same_bytes = result.nbytes() == block.size();
    (same_bytes ? target.view(result.scalar_type()) : target).copy_(flat(result));
  }

  bool compares_uint64() const {
    return call_.dtype == at::kUInt64 && (call_.op == ReduceOp::Min || call_.op == ReduceOp::Max);
  }

  c10d::ReduceOp op() const {
    const bool is_or = call_.dtype == at::kBool && call_.op == ReduceOp::Sum;
    static_assert(static_cast<int>(ReduceOp::BitXor) == c10d::ReduceOp::BXOR, "the same order");
    return static_cast<c10d::ReduceOp::RedOpType>(is_or ? ReduceOp::Max : call_.op);
  }

  void all_reduce(const Block& input, const Block& output) {
    Tensors tensors = {input.is(output) ? operand(input) : operand(input).clone()};
    finish(group_.allreduce(tensors, {.reduceOp = op(), .timeout = call_.timeout}));
    store(tensors[0], output);
  }

  void reduce(const Block& input, int root) {
    // Gloo uses the tensors of the other members as scratch space.
    Tensors tensors = {operand(input).clone()};
    try {
      finish(
          group_.reduce(tensors, {.reduceOp = op(), .rootRank = root, .timeout = call_.timeout}));
    } catch (const c10::Error&) {
      // A Python subclass that has no reduce. In older versions of torch, none can have one.
      if (group_.hasBackends()) throw;
      finish(group_.allreduce(tensors, {.reduceOp = op(), .timeout = call_.timeout}));
    }
    if (root == rank_) store(tensors[0], call_.receives[rank_]);
  }

  void reduce_scatter() {
    if (!all_equal(call_.sends)) {
      for (int root = 0; root < std::ssize(call_.sends); ++root) {
        if (call_.sends[root].size() != 0) reduce(call_.sends[root], root);
      }
      return;
    }
    const c10d::ReduceScatterOptions options{.reduceOp = op(), .timeout = call_.timeout};
    Tensors outputs = {flat(operand(call_.receives[rank_]))};
    if (const auto whole = joined(call_.sends); whole && is_nccl_) {
      at::Tensor input = flat(operand(*whole));
      finish(group_._reduce_scatter_base(outputs[0], input, options));
    } else {
      std::vector<Tensors> inputs(1);
      for (const Block& block : call_.sends) inputs[0].push_back(flat(operand(block)));
      finish(group_.reduce_scatter(outputs, inputs, options));
    }
    store(outputs[0], call_.receives[rank_]);
  }

  c10d::ProcessGroup& group_;
  const Collective& call_;
  const int rank_;
  const bool is_nccl_;
};

}  // namespace

c10::intrusive_ptr<c10d::ProcessGroup> wrap_backend(
    const c10::intrusive_ptr<c10d::Backend>& backend) {
  auto group =
      c10::make_intrusive<c10d::ProcessGroup>(nullptr, backend->getRank(), backend->getSize());
  group->setDefaultBackend(c10d::ProcessGroup::CUSTOM);
  // setBackend binds the backend to the group's device, or unbinds it.
  group->setBoundDeviceId(backend->getBoundDeviceId());
  for (const auto device : {at::kCPU, at::kCUDA}) {
    group->setBackend(device, c10d::ProcessGroup::CUSTOM, backend);
  }
  return group;
}

at::Tensor movable_view(const Block& block) {
  const at::AutoDispatchBelowADInplaceOrView unseen_by_autograd;
  const at::Tensor view = view_of(block);
  return is_common(view.scalar_type()) ? view : flat(view).view(at::kByte);
}

void check_nccl_can(const Collective& call) {
  if (is_reduction(call.primitive) && call.op >= ReduceOp::BitAnd) {
    throw Unavailable("NCCL has no ", to_string(call.op));
  }
}

void run_on_c10d(c10d::ProcessGroup& group, const Collective& call, int rank, bool is_nccl) {
  const at::AutoDispatchBelowADInplaceOrView unseen_by_autograd;
  Translation(group, call, rank, is_nccl).run();
}

}  // namespace dist_c10d
