#include "calls/call.h"

#include <c10/util/ScopeExit.h>
#include <cxxabi.h>

#include <algorithm>

#include "backend/cpu/reduce.h"
#include "backend/streams.h"
#include "calls/overlap.h"
#include "dist_c10d/embedding.h"
#include "frontend/frontend.h"
#include "group/profiler.h"

namespace dist_c10d {
namespace {

using c10::DispatchKey;

// Tensors that have no plain memory of their own.
constexpr c10::DispatchKeySet kWrappers({DispatchKey::Python, DispatchKey::Functionalize,
                                         DispatchKey::FuncTorchBatched,
                                         DispatchKey::FuncTorchGradWrapper, DispatchKey::Batched,
                                         DispatchKey::ZeroTensor});

/// For all but the usual dense CPU tensor.
[[gnu::cold, gnu::noinline]] void check_kind(const at::Tensor& tensor, bool allows_sparse) {
  if (!tensor.defined()) throw InvalidArgument("a tensor is undefined");
  if (tensor.key_set().has_any(kWrappers)) {
    throw InvalidArgument(
        "a tensor subclass, or a tensor that is being compiled or transformed, cannot take part; "
        "torch.compile and torch.export take the blocking functions of dist_c10d, but share");
  }
  if (!tensor.is_cpu() && !tensor.is_cuda())
    throw InvalidArgument("tensors on ", tensor.device(), " cannot take part");
  if (tensor.layout() != at::kStrided && !(tensor.is_sparse() && allows_sparse)) {
    throw InvalidArgument(
        "a ", tensor.layout(),
        " tensor cannot take part: only all_reduce with sum takes sparse ones, in COO form");
  }
  if (tensor.is_nested() || tensor.is_quantized())
    throw InvalidArgument("a nested or quantized tensor cannot take part");
}

/// Returns the size of its values in bytes.
int64_t check_has_memory(const at::Tensor& tensor, bool allows_sparse) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  if (!is_plain_cpu(impl)) [[unlikely]] {
    check_kind(tensor, allows_sparse);
    if (tensor.is_sparse()) return tensor._values().numel() * tensor.element_size();
  }
  const auto width = static_cast<int64_t>(impl.dtype().itemsize());
  const int64_t bytes = impl.numel() * width;
  const int64_t end =
      impl.storage_offset() * width + (impl.is_contiguous() ? bytes : span_in_bytes(tensor));
  if (bytes != 0 && std::cmp_greater(end, impl.unsafe_storage().nbytes())) [[unlikely]] {
    throw InvalidArgument("a tensor's storage has been freed or shrunk");
  }
  return bytes;
}

std::string describe_current_exception() {
  try {
    throw;
  } catch (const std::exception& error) {
    const std::string text = message_of(error);
    return text.substr(0, text.find('\n'));
  } catch (...) {
    return "it was interrupted";
  }
}

thread_local bool is_in_dry_run = false;

}  // namespace

void embedding::dry_run(const std::function<void()>& calls) {
  const auto restore =
      c10::make_scope_exit([outer = std::exchange(is_in_dry_run, true)] { is_in_dry_run = outer; });
  calls();
}

bool is_dry_run(const ProcessGroup& handle) {
  if (handle.expected_size() < 0 || !is_in_dry_run) return false;
  if (handle.members()) return true;
  if (handle.expected_rank() < 0) return false;
  const auto live = Frontend::current().resolve(handle.name());
  return !live || live->backend_name() == "null";
}

void wait_for_collectives(const ProcessGroup& handle, const at::Tensor& input) {
  if (const auto group = handle.is_inert() ? nullptr : Frontend::current().resolve(handle.name()))
    group->wait_for_collectives(input.device());
}

void Call::begin(const ProcessGroup& handle, Duration timeout) {
  group_.check_expected(handle);
  extras_.shard_set = handle.shard_set();
  info_.timeout = timeout == kDefaultTimeout ? group_.spec().timeout : resolve_timeout(timeout, {});
}

int Call::root(Rank member) {
  const int64_t position = member.is_global ? group_.group_rank(member.value) : member.value;
  info_.root = group_.global_rank(position);
  return static_cast<int>(position);
}

int64_t Call::add(const at::Tensor& tensor) {
  const int64_t bytes = check_has_memory(tensor, allows_sparse_);
  if (tensors_.empty()) {
    info_.device = tensor.device();
    info_.dtype = tensor.scalar_type();
  } else if (tensor.scalar_type() != info_.dtype && !allows_mixed_dtypes_) {
    throw InvalidArgument("the tensors must have one dtype, not ", info_.dtype, " and ",
                          tensor.scalar_type());
  } else if (tensor.device() != info_.device &&
             !(allows_mixed_devices_ && tensor.device().type() == info_.device.type())) {
    throw InvalidArgument("the tensors must be on one device, not ", info_.device, " and ",
                          tensor.device());
  }
  tensors_.push_back(&tensor);
  return bytes;
}

[[gnu::flatten]] void Call::reads(const at::Tensor& tensor) {
  bytes_read_ += add(tensor);
  marks_.reads(tensor);
}

bool Call::moves_one_way() {
  extras_.needs_gradient = marks_.send_one_way();
  extras_.marks_what_it_receives = !written_.empty() && c10::GradMode::is_enabled();
  if (extras_.needs_gradient && !group_.has_own_backend(info_.device)) {
    TORCH_WARN_ONCE(
        "dist_c10d: no gradient comes back for a tensor that an in-place call sends, and this "
        "backend cannot tell the receiver so. Use dist_c10d.functional, or send tensor.detach()");
  }
  return extras_.needs_gradient;
}

void Call::reads_and_returns(const at::Tensor& tensor) {
  reads(tensor);
  returned_.push_back(&tensor);
}

[[gnu::flatten]] void Call::writes(const at::Tensor& tensor) {
  bytes_written_ += add(tensor);
  marks_.writes(tensor);
  written_.push_back(&tensor);
  returned_.push_back(&tensor);
}

void Call::reads(const Tensors& tensors) {
  for (const at::Tensor& tensor : tensors) reads(tensor);
}

void Call::writes(const Tensors& tensors) {
  for (const at::Tensor& tensor : tensors) writes(tensor);
}

void Call::reduces_with(ReduceOp op) {
  if (op > ReduceOp::BitXor) throw InvalidArgument("there is no op ", static_cast<int>(op));
  for (const at::Tensor* tensor : tensors_) {
    const at::ScalarType dtype = tensor->scalar_type();
    if (is_defined(op, dtype) || (allows_integer_average_ && is_integer_average(op, dtype)))
      continue;
    throw InvalidArgument(to_string(op), " is not defined for ", dtype);
  }
  if (extras_.premultiplier.defined()) [[unlikely]]
    check_premultiplier(op);
  info_.op = op;
}

void Call::check_premultiplier(ReduceOp op) const {
  const at::Tensor& factor = extras_.premultiplier;
  if (op != ReduceOp::Sum || allows_sparse_) {
    throw InvalidArgument("only a sum of dense tensors takes a premultiplier");
  }
  if (factor.numel() != 1 || factor.is_complex() ||
      (!factor.is_cpu() && factor.device() != info_.device)) {
    throw InvalidArgument("a premultiplier must be one real number, on the CPU or on ",
                          info_.device);
  }
  for (const at::Tensor* tensor : tensors_) {
    if (!is_defined(ReduceOp::Avg, tensor->scalar_type())) {
      throw InvalidArgument("a premultiplied sum is not defined for ", tensor->scalar_type());
    }
  }
}

void Call::expect_count(const char* what, size_t count, size_t expected) const {
  if (count != expected)
    throw InvalidArgument(what, " has ", count, " items, but needs ", expected);
}

void Call::expect_elements(const char* what, const at::Tensor& tensor, int64_t expected) const {
  if (tensor.numel() != expected) {
    throw InvalidArgument(what, " has ", tensor.numel(), " elements, but needs ", expected);
  }
}

void Call::expect_whole(const at::Tensor& whole, const at::Tensor& part) const {
  if (whole.numel() == part.numel() * size()) {
    if (whole.dim() <= 1 || part.dim() <= 1 || whole.numel() == 0) return;
    const at::IntArrayRef row = whole.sizes().slice(1);
    const bool is_by_member = whole.size(0) == size();
    if (is_by_member || row == part.sizes().slice(1)) return;
  }
  throw InvalidArgument("a tensor of shape ", whole.sizes(), " is not ", size(),
                        " tensors of shape ", part.sizes(),
                        ", concatenated or stacked along dimension 0");
}

void Call::accept(bool is_on_stream) {
  const bool is_plain =
      written_.empty() || (written_.size() == 1 && !allows_sparse_ && written_[0]->is_contiguous());
  if (!is_plain && elements_overlap(written_)) {
    throw InvalidArgument(
        written_.size() == 1
            ? "the output overlaps itself, as an expanded tensor does; pass a clone"
            : "the outputs overlap in memory");
  }
  group_.check_serves(info_.device);
  const bool goes_through_cpu = !info_.device.is_cpu() && !is_on_stream;
  if (goes_through_cpu) check_not_captured(info_.device, "a call that goes through the CPU");
  info_.bytes = std::max(bytes_read_, bytes_written_);
  for (const at::Tensor* tensor : written_) note_write(*tensor);
  if (marked_ == Marks::Received) moves_one_way();
  if (marks_.may_change()) [[unlikely]] {
    marks_.update(info_.name, written_,
                  marked_ == Marks::OwnSlot ? std::optional(Part{rank(), size()}) : std::nullopt,
                  /*keeps_old=*/info_.op && tensors_.size() == written_.size());
  }
  // Another thread, with other streams, may be the one to copy these to the CPU.
  if (goes_through_cpu) {
    for (const at::Tensor* tensor : tensors_) current_stream(tensor->device()).synchronize();
  }
}

template <class Job>
class Call::StagedRequest final : public CollectiveRequest {
 public:
  StagedRequest(const Call& checked, Job job)
      : CollectiveRequest(checked.info_),
        group_(checked.group_),
        extras_(checked.extras_),
        job_(std::move(job)),
        stage_(group_, call, extras_.premultiplier,
               checked.is_async_ ? std::thread::id() : std::this_thread::get_id()) {
    stage_.announce(extras_.shard_set, extras_.needs_gradient);
  }

  [[gnu::flatten]] bool advance() override {
    if (!has_begun_) {
      if (extras_.is_barrier && group_.awaits_launched_collectives()) return false;
      has_begun_ = true;
      job_(stage_);
    }
    if (!stage_.advance()) return false;
    stage_.commit();
    if (extras_.marks_what_it_receives && group_.cpu_backend().root_needed_gradient())
      epilogue = mark_received;
    return true;
  }

 private:
  const Group& group_;
  const Extras extras_;
  const Job job_;
  Stage stage_;
  bool has_begun_ = false;
};

[[gnu::flatten]] Work Call::complete(c10::function_ref<void(Stage&)> job) {
  accept(/*is_on_stream=*/false);
  StagedRequest request(*this, job);
  was_issued_ = true;
  group_.run(request);
  if (request.epilogue != nullptr) [[unlikely]]
    request.epilogue(info_.name, listed(returned_));
  return {};
}

Work Call::start(std::function<void(Stage&)> job) {
  accept(/*is_on_stream=*/false);
  auto request = std::make_unique<StagedRequest<decltype(job)>>(*this, std::move(job));
  Tensors outputs = listed(returned_);
  was_issued_ = true;
  return group_.start(std::move(request), std::move(outputs));
}

Work Call::launch(c10::function_ref<void(Stage&)> job) {
  if (reads_on_cpu_ || extras_.is_barrier)
    check_not_captured(info_.device, "a call that waits for the GPU");
  group_.gpu_backend().check_can(info_.op, info_.device);
  accept(/*is_on_stream=*/true);
  // A job that waits for the GPU anyway has nothing to gain from another stream.
  Group::LaunchOptions options{.is_aside = is_async_ && !reads_on_cpu_,
                               .blocks_cpu = extras_.is_barrier};
  if (is_async_ || extras_.is_barrier) options.results = listed(returned_);
  if (options.is_aside) {
    options.used = listed(tensors_);
    if (extras_.premultiplier.defined() && extras_.premultiplier.is_cuda())
      options.used.push_back(extras_.premultiplier);
  }
  const auto on_stream = [&] {
    Stage stage(group_, info_, extras_.premultiplier);
    stage.announce(extras_.shard_set, /*needs_gradient=*/false);
    job(stage);
    stage.commit();
  };
  was_issued_ = true;
  Work work = group_.launch(info_, on_stream, std::move(options));
  if (is_async_) return work;
  work.wait();
  return {};
}

std::optional<Work> Call::try_launch(c10::function_ref<void(Stage&)> job) {
  try {
    return launch(job);
  } catch (const Unavailable& error) {
    if (group_.launches_collectives(info_.device)) throw;
    if (rank() == 0) {
      TORCH_WARN("dist_c10d: falling back to copies through the CPU: ", error.detail());
    }
    was_issued_ = false;
    return std::nullopt;
  }
}

[[gnu::noinline]] void Call::raise(const Error& error) const {
  throw_error(error.kind(), info_.error_prefix(group_.name()) + error.detail());
}

[[gnu::flatten]] Work collective(const char* name, const CallOptions& options,
                                 c10::function_ref<Work(Call&)> body, Marks marked) {
  if (is_idle(options.group)) return {};
  const ProfiledScope profiled(name);
  const auto group = Frontend::current().get_or_create(options.group);
  Call call(*group, name, options.async_op, marked);
  group->check_healthy(call.info());
  try {
    group->wait_for_callbacks(/*is_collective=*/true);
    call.begin(options.group, options.timeout);
    if (options.premultiplier.defined()) call.premultiplies_by(options.premultiplier);
    if (options.averages_integers) call.allow_integer_average();
    return body(call);
  } catch (const Error& error) {
    if (call.was_issued()) throw;
    group->refuse(call.info(), error.detail());
    call.raise(error);
  } catch (...) {
    if (!call.was_issued()) group->refuse(call.info(), describe_current_exception());
    throw;
  }
}

void embedding::keep_place(const char* name, const ProcessGroup& handle,
                           const std::function<void()>& attempt) {
  const auto group = handle.is_inert() ? nullptr : Frontend::current().resolve(handle.name());
  const int64_t issued = group ? group->issued() : 0;
  try {
    attempt();
  } catch (const abi::__forced_unwind&) {
    throw;  // How Python ends a daemon thread.
  } catch (...) {
    if (group && group->issued() == issued && !group->watch().has_failed()) {
      group->refuse({.name = name}, describe_current_exception());
    }
    throw;
  }
}

void embedding::refuse_collective(const char* name, const ProcessGroup& group, const Error& error) {
  collective(name, {.group = group},
             [&](Call&) -> Work { throw_error(error.kind(), error.detail()); });
  throw_error(error.kind(), error.detail());
}

}  // namespace dist_c10d
