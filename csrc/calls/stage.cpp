#include "calls/stage.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "backend/block_view.h"
#include "backend/streams.h"
#include "base/block_pool.h"

namespace dist_c10d {
namespace {

bool overlap(const Block& a, const Block& b) {
  const std::less<> before;
  return a.size() != 0 && b.size() != 0 && before(a.bytes.data(), b.bytes.data() + b.size()) &&
         before(b.bytes.data(), a.bytes.data() + a.size());
}

void run_unseen(const std::function<void()>& fn) {
  const at::AutoDispatchBelowADInplaceOrView unseen_by_autograd;
  fn();
}

class PooledAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0 || c10::memoryProfilingEnabled()) return c10::GetCPUAllocator()->allocate(bytes);
    void* data = block_pool::take(bytes);
    return {data, data, block_pool::give_back, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

}  // namespace

at::Tensor new_tensor(at::IntArrayRef sizes, at::ScalarType dtype, c10::Device device) {
  if (!device.is_cpu()) return at::empty(sizes, at::dtype(dtype).device(device));
  static auto* const allocator = new PooledAllocator;  // Tensors may outlive statics.
  return at::detail::empty_generic(sizes, allocator, c10::DispatchKeySet(c10::DispatchKey::CPU),
                                   dtype, std::nullopt);
}

void copy_result(const at::Tensor& to, const at::Tensor& from) {
  to.copy_(from);
  // Into a tensor with gaps, the last step is a kernel on this thread's stream.
  if (from.is_cpu() && !to.is_cpu()) current_stream(to.device()).synchronize();
}

Blocks Staging::read(const Tensors& tensors) {
  Blocks blocks;
  for (const at::Tensor& tensor : tensors) blocks.push_back(read(tensor));
  return blocks;
}

Blocks Staging::write(const Tensors& tensors) {
  Blocks blocks;
  for (const at::Tensor& tensor : tensors) blocks.push_back(write(tensor));
  return blocks;
}

const at::Tensor& Staging::scratch(const at::Tensor& like, at::IntArrayRef sizes) {
  return keep(new_tensor(sizes, like.scalar_type(), on_cpu_ ? at::kCPU : like.device()));
}

Block Staging::stand_in(const at::Tensor& tensor, bool is_read, bool is_written) {
  const at::AutoDispatchBelowADInplaceOrView unseen_by_autograd;
  const at::Tensor& dense = scratch(tensor, tensor.sizes());
  if (is_written) kept_.front().second = tensor;
  if (is_read) dense.copy_(tensor);
  return writable(dense);
}

void Staging::copy_back() {
  const at::AutoDispatchBelowADInplaceOrView unseen_by_autograd;
  for (const auto& [dense, original] : kept_) {
    if (original.defined()) copy_result(original, dense);
  }
}

void Stage::agree_on(at::IntArrayRef sizes, at::ScalarType dtype) {
  shapes_.append(sizes.begin(), sizes.end());
  shapes_.push_back(~static_cast<int64_t>(dtype));
}

Blocks Stage::split(const Block& whole, at::IntArrayRef counts, size_t unit) {
  Blocks parts(counts.size());
  size_t offset = 0;
  for (size_t member = 0; member < counts.size(); ++member) {
    parts[member] = whole.part(offset, counts[member] * unit);
    offset += parts[member].size();
  }
  return parts;
}

Collective& Stage::begin(Primitive primitive, const Block& typical, int root) {
  const bool is_first = gpu_ || (later_.empty() && !std::exchange(has_first_, true));
  Collective& collective = is_first ? first_ : std::get<Collective>(later_.emplace_back());
  collective.primitive = primitive;
  collective.op = is_reduction(primitive) ? op_ : ReduceOp::Sum;
  collective.dtype = typical.tensor ? typical.tensor->scalar_type() : at::kByte;
  collective.root = root;
  collective.sends.assign(size_, Block());
  collective.receives.assign(size_, Block());
  collective.label = label_;
  collective.shard_set = shard_set_;
  collective.needs_gradient = needs_gradient_;
  collective.name = call_.name;
  collective.timeout = call_.timeout;
  collective.waiter = waiter_;
  return collective;
}

void Stage::copy(const Block& to, const Block& from) const {
  if (cpu_) return copy_bytes(from.bytes, to.bytes.data());
  view_of(to).copy_(view_of(from));
}

void Stage::then(std::function<void()> fn) {
  if (gpu_) return run_unseen(fn);
  later_.emplace_back(std::move(fn));
}

bool Stage::advance() {
  if (has_first_ && !advance(first_)) return false;
  for (has_first_ = false; !later_.empty(); later_.pop_front()) {
    auto* collective = std::get_if<Collective>(&later_.front());
    if (collective == nullptr) {
      run_unseen(std::get<1>(later_.front()));
    } else if (!advance(*collective)) {
      return false;
    }
  }
  return true;
}

bool Stage::advance(Collective& collective) {
  if (!is_posted_) {
    collective.shapes = shapes_;
    cpu_->post(collective);
  }
  is_posted_ = !cpu_->advance_collective();
  return !is_posted_;
}

void Stage::spread(PerMember blocks, Blocks& parts) const {
  if (blocks.size() != 1) return parts.assign(blocks.begin(), blocks.end());
  const size_t part = blocks[0].size() / size_;
  for (int member = 0; member < size_; ++member)
    parts[member] = blocks[0].part(member * part, part);
}

void Stage::run(Collective& collective) {
  if (premultiplier_.defined() && is_reduction(collective.primitive)) [[unlikely]]
    premultiply(collective);
  copy_sends_that_are_overwritten(collective);
  if (cpu_) return;
  collective.shapes = shapes_;
  batch_ ? batch_->push_back(collective) : gpu_->run(collective);
}

template <class NeedsCopy, class Copy>
void Stage::replace_sends(Collective& collective, NeedsCopy needs_copy, Copy copy) {
  // Members must choose alike between a backend's forms for lists and for whole tensors, so a whole
  // one stays whole.
  if (collective.primitive == Primitive::ReduceScatter) {
    if (std::ranges::none_of(std::views::iota(0, size_), needs_copy)) return;
    if (const auto whole = joined(collective.sends)) {
      return spread(read(keep(copy(view_of(*whole)))), collective.sends);
    }
  }
  Block original;
  Block replacement;
  for (int member = 0; member < size_; ++member) {
    Block& send = collective.sends[member];
    if (!needs_copy(member)) continue;
    if (replacement.tensor == nullptr || !send.is(original)) {
      original = send;
      replacement = read(keep(copy(view_of(send))));
    }
    send = replacement;
  }
}

void Stage::copy_sends_that_are_overwritten(Collective& collective) {
  // A block that is this member's own send and receive is safe: each part goes before it changes.
  // A reduce-scatter may have written it before it has sent it to the others as well.
  const bool is_sent_in_step = collective.primitive != Primitive::ReduceScatter;
  const Block own = collective.sends[rank_];
  const bool own_is_in_place = own.is(collective.receives[rank_]);
  const bool swaps =
      collective.primitive == Primitive::AllToAll && cpu_ && cpu_->traits().swaps_in_place;
  const auto is_overwritten = [&](int member) {
    const Block& send = collective.sends[member];
    if (own_is_in_place && send.is(own) && (is_sent_in_step || member == rank_)) return false;
    if (swaps && send.is(collective.receives[member])) return false;
    return std::ranges::any_of(collective.receives,
                               [&](const Block& receive) { return overlap(send, receive); });
  };
  replace_sends(collective, is_overwritten, [](const at::Tensor& send) { return send.clone(); });
}

[[gnu::noinline]] void Stage::premultiply(Collective& collective) {
  const bool is_built_in = gpu_ && gpu_->premultiplies(collective.dtype);
  collective.premultiplier = is_built_in ? &premultiplier_ : nullptr;
  if (is_built_in) return;
  const auto scaled = [&](const at::Tensor& send) {
    const at::Tensor factor = premultiplier_.detach().reshape({});
    const at::Tensor operand = c10::isFloat8Type(send.scalar_type()) ? send.to(at::kFloat) : send;
    return operand.mul(send.is_cpu() ? factor.cpu() : factor).to(send.scalar_type());
  };
  replace_sends(
      collective, [&](int member) { return collective.sends[member].tensor != nullptr; }, scaled);
}

void Stage::together(c10::function_ref<void()> add) {
  std::vector<Collective> batch;
  batch_ = &batch;
  add();
  batch_ = nullptr;
  gpu_->run(batch);
}

void Stage::barrier() { run(begin(Primitive::Barrier, {})); }

void Stage::broadcast(const Block& output, const Block& input, int root) {
  Collective& collective = begin(Primitive::Broadcast, output, root);
  if (rank_ == root) std::ranges::fill(collective.sends, input);
  collective.receives[root] = output;
  run(collective);
}

void Stage::all_gather(PerMember outputs, const Block& input) {
  Collective& collective = begin(Primitive::AllGather, input);
  std::ranges::fill(collective.sends, input);
  spread(outputs, collective.receives);
  run(collective);
}

void Stage::gather(const Blocks& outputs, const Block& input, int root) {
  Collective& collective = begin(Primitive::Gather, input, root);
  collective.sends[root] = input;
  if (rank_ == root) collective.receives = outputs;
  run(collective);
}

void Stage::scatter(const Block& output, const Blocks& inputs, int root) {
  Collective& collective = begin(Primitive::Scatter, output, root);
  if (rank_ == root) collective.sends = inputs;
  collective.receives[root] = output;
  run(collective);
}

void Stage::all_to_all(PerMember outputs, PerMember inputs) {
  Collective& collective = begin(Primitive::AllToAll, inputs[0]);
  spread(inputs, collective.sends);
  spread(outputs, collective.receives);
  run(collective);
}

[[gnu::flatten]] void Stage::all_reduce(const Block& output, const Block& input) {
  Collective& collective = begin(Primitive::AllReduce, input);
  std::ranges::fill(collective.sends, input);
  std::ranges::fill(collective.receives, output);
  run(collective);
}

void Stage::reduce(const Block& block, int root) {
  Collective& collective = begin(Primitive::Reduce, block, root);
  collective.sends[root] = block;
  if (rank_ == root) std::ranges::fill(collective.receives, block);
  run(collective);
}

void Stage::reduce_scatter(const Block& output, PerMember inputs) {
  Collective& collective = begin(Primitive::ReduceScatter, output);
  spread(inputs, collective.sends);
  std::ranges::fill(collective.receives, output);
  run(collective);
}

}  // namespace dist_c10d
