#pragma once

#include <ATen/core/Tensor.h>

#include <forward_list>
#include <list>
#include <variant>

#include "backend/backend.h"
#include "dist_c10d/work.h"
#include "group/group.h"

namespace dist_c10d {

/// `at::empty`. On the CPU it avoids the dispatcher, and takes its memory from the `block_pool`.
at::Tensor new_tensor(at::IntArrayRef sizes, at::ScalarType dtype, c10::Device device);

/// `to.copy_(from)`. From the CPU it is finished on return, since any thread may have made it.
void copy_result(const at::Tensor& to, const at::Tensor& from);

/// Gives backends dense blocks of logical values. A tensor that already is one is used where it
/// lies, and must outlive this. Any other is copied, and if it is written, copied back by `commit`.
class Staging {
 public:
  /// With `on_cpu`, GPU tensors are copied too.
  explicit Staging(bool on_cpu) : on_cpu_(on_cpu) {}

  Block read(const at::Tensor& tensor) {
    return is_dense(tensor) ? whole(tensor) : stand_in(tensor, true, false);
  }
  Block write(const at::Tensor& tensor) {
    return is_dense(tensor) ? writable(tensor) : stand_in(tensor, false, true);
  }
  Block update(const at::Tensor& tensor) {
    return is_dense(tensor) ? writable(tensor) : stand_in(tensor, true, true);
  }
  Blocks read(const Tensors& tensors);
  Blocks write(const Tensors& tensors);

  /// A reference that lasts as long as this does.
  const at::Tensor& keep(at::Tensor tensor) {
    return kept_.emplace_front(std::move(tensor), at::Tensor()).first;
  }
  /// An uninitialised dense tensor with the dtype of `like`, where the backend wants it.
  const at::Tensor& scratch(const at::Tensor& like, at::IntArrayRef sizes);

  void commit() {
    if (!kept_.empty()) copy_back();
  }

 private:
  bool is_dense(const at::Tensor& tensor) const {
    return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg() &&
           (!on_cpu_ || tensor.is_cpu());
  }
  static Block whole(const at::Tensor& tensor) {
    // Through the const pointer, so that reading a copy-on-write tensor does not copy it.
    const auto* data = static_cast<const std::byte*>(tensor.const_data_ptr());
    return {&tensor, {const_cast<std::byte*>(data), tensor.numel() * tensor.itemsize()}};
  }
  static Block writable(const at::Tensor& tensor) {
    return {
        &tensor,
        {static_cast<std::byte*>(tensor.mutable_data_ptr()), tensor.numel() * tensor.itemsize()}};
  }
  Block stand_in(const at::Tensor& tensor, bool is_read, bool is_written);
  void copy_back();

  bool on_cpu_;
  /// Each with the tensor that it is to be copied back to, if any.
  std::forward_list<std::pair<at::Tensor, at::Tensor>> kept_;
};

/// What a collective's job works with when its turn has come: staging, and the primitives.
///
/// A job never waits. On a GPU its primitives are launched as it names them, and on the CPU they
/// are noted, for `advance` to take in order. So what needs their results goes in `then`.
class Stage : public Staging {
 public:
  Stage(const Group& group, const CallInfo& call, const at::Tensor& premultiplier,
        std::thread::id waiter = {})
      : Staging(!group.launches_collectives(call.device)),
        op_(call.op.value_or(ReduceOp::Sum)),
        cpu_(group.launches_collectives(call.device) ? nullptr : &group.cpu_backend()),
        gpu_(cpu_ ? nullptr : &group.gpu_backend()),
        call_(call),
        premultiplier_(premultiplier),
        waiter_(waiter),
        rank_(group.rank()),
        size_(group.size()) {}

  /// On the CPU: true once all that the job has noted is done.
  bool advance();

  int rank() const { return rank_; }
  int size() const { return size_; }
  ReduceOp op() const { return op_; }
  void set_op(ReduceOp op) { op_ = op; }

  /// Makes it a `Mismatch` unless all members give the same shapes, in the same order.
  void agree_on(at::IntArrayRef sizes, at::ScalarType dtype);
  void agree_on(const at::Tensor& tensor) { agree_on(tensor.sizes(), tensor.scalar_type()); }
  /// The same for words that say what the tensors are. They must outlive this.
  void label(std::string_view words) { label_ = words; }

  /// Sets the fields of these names in each `Collective`.
  void announce(int64_t shard_set, bool needs_gradient) {
    shard_set_ = shard_set;
    needs_gradient_ = needs_gradient;
  }

  /// Copies at once, so it comes before any primitive.
  void copy(const Block& to, const Block& from) const;
  /// Runs `fn` after all that came before it, unseen by autograd. It may name more primitives.
  void then(std::function<void()> fn);
  /// Lets what follows read the results of the primitives so far on the CPU.
  void synchronize() {
    if (gpu_) gpu_->synchronize(call_.device);
  }

  /// Whether `together` may be used, and is quicker than packing.
  bool coalesces() const { return gpu_ && gpu_->coalesces(); }
  /// Runs the primitives that `add` calls, which are of one kind, as one. Their results are there
  /// only afterwards.
  void together(c10::function_ref<void()> add);

  /// Parts of `counts[i] * unit` bytes.
  static Blocks split(const Block& whole, at::IntArrayRef counts, size_t unit);

  /// A block for each member, or a single one, which is cut into equal parts.
  using PerMember = c10::ArrayRef<Block>;

  // Inputs may overlap outputs.
  void barrier();
  void broadcast(const Block& block, int root) { broadcast(block, block, root); }
  /// Only the root's input counts.
  void broadcast(const Block& output, const Block& input, int root);
  void all_gather(PerMember outputs, const Block& input);
  void gather(const Blocks& outputs, const Block& input, int root);
  void scatter(const Block& output, const Blocks& inputs, int root);
  void all_to_all(PerMember outputs, PerMember inputs);
  void all_reduce(const Block& output, const Block& input);
  void reduce(const Block& block, int root);
  void reduce_scatter(const Block& output, PerMember inputs);

 private:
  /// With every block empty.
  Collective& begin(Primitive primitive, const Block& typical, int root = 0);
  bool advance(Collective& collective);
  void spread(PerMember blocks, Blocks& parts) const;
  void run(Collective& collective);
  void copy_sends_that_are_overwritten(Collective& collective);
  void premultiply(Collective& collective);
  /// Gives the collective `copy(send)` in place of each send for which `needs_copy(member)`.
  template <class NeedsCopy, class Copy>
  void replace_sends(Collective& collective, NeedsCopy needs_copy, Copy copy);

  ReduceOp op_;
  // One of these is null.
  CpuBackend* cpu_;
  GpuBackend* gpu_;
  const CallInfo& call_;
  const at::Tensor& premultiplier_;
  std::thread::id waiter_;
  std::vector<Collective>* batch_ = nullptr;
  int rank_;
  int size_;
  c10::SmallVector<int64_t, 16> shapes_;
  std::string_view label_;
  int64_t shard_set_ = 0;
  bool needs_gradient_ = false;

  /// Most jobs are one primitive, which costs no allocation. On a GPU it holds each in turn.
  Collective first_;
  bool has_first_ = false;
  std::list<std::variant<Collective, std::function<void()>>> later_;
  bool is_posted_ = false;
};

}  // namespace dist_c10d
