// The one road that every call takes: find the group, check the arguments, translate ranks, and
// hand the group a job that stages the tensors and runs primitives.
#pragma once

#include <c10/util/FunctionRef.h>

#include <type_traits>

#include "calls/call_spec.h"
#include "calls/stage.h"
#include "group/group.h"

namespace dist_c10d {

/// Whether it is the usual strided CPU tensor, with its values in its memory as they are.
inline bool is_plain_cpu(const c10::TensorImpl& tensor) {
  // These keys say nothing of where a tensor's values are.
  constexpr c10::DispatchKeySet kBookkeeping =
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset;
  return tensor.key_set() - kBookkeeping == c10::DispatchKeySet(c10::DispatchKey::CPU);
}

/// Tells autograd that a tensor which it has saved is no longer what it was.
inline void note_write(const at::Tensor& tensor) {
  if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
}

constexpr bool is_valid_tag(int64_t tag) { return tag >= 0 && tag <= INT32_MAX; }

/// A call that is being checked. Every check throws `InvalidArgument`. The tensors that it is told
/// of must outlive it.
class Call {
 public:
  Call(Group& group, const char* name, bool is_async, Marks marked = Marks::AllOutputs)
      : group_(group), is_async_(is_async), marked_(marked) {
    info_.name = name;
  }

  int rank() const { return group_.rank(); }
  int size() const { return group_.size(); }
  Group& group() const { return group_; }
  const CallInfo& info() const { return info_; }

  /// Returns the group rank of the call's root, or of a message's other end.
  int root(Rank member);

  // The tensors must be strided, and share a dtype and a device, unless these come first.
  void allow_sparse() { allows_sparse_ = true; }
  void allow_mixed_dtypes() { allows_mixed_dtypes_ = true; }
  void allow_mixed_devices() { allows_mixed_devices_ = true; }

  void allow_integer_average() { allows_integer_average_ = true; }

  /// The job reads tensors on the CPU, which on a GPU means waiting for it.
  void reads_on_cpu() { reads_on_cpu_ = true; }
  /// It ends only when the GPU has finished the collectives before it.
  void is_barrier() { extras_.is_barrier = true; }

  void reads(const at::Tensor& tensor);
  void writes(const at::Tensor& tensor);
  /// An input that is also in the work's result, as the source's tensor of a broadcast is.
  void reads_and_returns(const at::Tensor& tensor);
  void reads(const Tensors& tensors);
  void writes(const Tensors& tensors);
  /// After the tensors.
  void reduces_with(ReduceOp op);
  /// Before that.
  void premultiplies_by(const at::Tensor& factor) { extras_.premultiplier = factor; }

  void expect_count(const char* what, size_t count, size_t expected) const;
  void expect_elements(const char* what, const at::Tensor& tensor, int64_t expected) const;
  /// `whole` must be one `part` for each member, concatenated, stacked or flattened.
  void expect_whole(const at::Tensor& whole, const at::Tensor& part) const;

  /// Runs `job(stage, args...)` in the group's order. The arguments are copied only if the job
  /// outlives the call, so `job` must capture nothing.
  template <class Job, class... Args>
  Work run(Job job, const Args&... args) {
    static_assert(std::is_empty_v<Job>);
    const auto here = [&](Stage& stage) { job(stage, args...); };
    if (tensors_.empty()) info_.device = group_.control_device();
    if (group_.launches_collectives(info_.device)) {
      if (auto work = try_launch(here)) return *std::move(work);
    }
    if (is_async_) return start([job, args...](Stage& stage) { job(stage, args...); });
    return complete(here);
  }

  /// Returns whether the receivers are to mark what they get. `accept` does this for
  /// `Marks::Received`.
  bool moves_one_way();
  /// Ends the checks, and tells autograd what will be written. `run` does this itself.
  void accept(bool is_on_stream);

  /// Starts the checks. Throws `WrongShard` too.
  void begin(const ProcessGroup& handle, Duration timeout);
  /// Whether it has been given to the group, and so has a place in its order.
  bool was_issued() const { return was_issued_; }
  /// Throws `error` again, saying which call it was.
  [[noreturn]] void raise(const Error& error) const;

 private:
  using TensorList = c10::SmallVector<const at::Tensor*, 16>;

  /// What a job needs apart from `CallInfo`, which is copied into the record of every call.
  struct Extras {
    at::Tensor premultiplier;
    int64_t shard_set = 0;
    bool is_barrier = false;
    bool needs_gradient = false;
    bool marks_what_it_receives = false;
  };

  template <class Job>
  class StagedRequest;

  void check_premultiplier(ReduceOp op) const;
  Work complete(c10::function_ref<void(Stage&)> job);
  Work start(std::function<void(Stage&)> job);
  Work launch(c10::function_ref<void(Stage&)> job);
  /// Gives nothing if this is the call that finds members sharing a GPU.
  std::optional<Work> try_launch(c10::function_ref<void(Stage&)> job);
  /// Returns its size in bytes.
  int64_t add(const at::Tensor& tensor);

  Group& group_;
  CallInfo info_;
  Extras extras_;
  bool is_async_;
  Marks marked_;
  bool reads_on_cpu_ = false;
  bool allows_sparse_ = false;
  bool allows_mixed_dtypes_ = false;
  bool allows_mixed_devices_ = false;
  bool allows_integer_average_ = false;
  bool was_issued_ = false;
  int64_t bytes_read_ = 0;
  int64_t bytes_written_ = 0;
  TensorList tensors_;
  TensorList written_;
  TensorList returned_;
  GradientMarks marks_;
};

/// For a call that reads `input` before its turn: waits for the group's collectives so far, which
/// may write that.
void wait_for_collectives(const ProcessGroup& handle, const at::Tensor& input);

/// Whether the handle's calls only go through the motions. See `embedding::dry_run`.
bool is_dry_run(const ProcessGroup& handle);
inline bool is_idle(const ProcessGroup& handle) { return handle.is_inert() || is_dry_run(handle); }

/// Makes a collective: `body` checks the arguments, and returns `call.run(...)`. If it throws
/// before that, a refusal takes the call's place in the group's order. With an idle handle, does
/// nothing.
Work collective(const char* name, const CallOptions& options, c10::function_ref<Work(Call&)> body,
                Marks marked = Marks::AllOutputs);
inline Work collective(const CallSpec& spec, const CallOptions& options,
                       c10::function_ref<Work(Call&)> body) {
  return collective(spec.name, options, body, spec.marks);
}

// Blocking collectives on numbers that the library itself needs, with their results on the CPU.
// `purpose` is for errors.

/// A row for each member.
at::Tensor gather_pairs(int64_t first, int64_t second, const ProcessGroup& handle,
                        const char* purpose);
at::Tensor largest_of_all(at::ArrayRef<uint8_t> own, const ProcessGroup& handle,
                          const char* purpose, std::optional<c10::Device> through = {});

/// The body of `all_reduce` for a sparse COO tensor. The result is coalesced.
Work all_reduce_sparse(Call& call, const at::Tensor& tensor, ReduceOp op);

/// The tensor in a list, where c10d's interface takes a list of one.
const at::Tensor& only(const Tensors& tensors);

}  // namespace dist_c10d
