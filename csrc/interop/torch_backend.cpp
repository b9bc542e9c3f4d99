#include "dist_c10d/torch_backend.h"

#include "base/waiting.h"
#include "calls/call.h"
#include "dist_c10d/embedding.h"
#include "dist_c10d/interop.h"
#include "dist_c10d/setup.h"
#include "frontend/frontend.h"
#include "interop/torch_work.h"

namespace dist_c10d {
namespace {

ReduceOp from_c10d(const c10d::ReduceOp& op) {
  return op.op_ == c10d::ReduceOp::PREMUL_SUM ? ReduceOp::Sum : static_cast<ReduceOp>(op.op_);
}

at::Tensor premultiplier_of(const c10d::ReduceOp& op, const ProcessGroup& group) {
  if (op.op_ != c10d::ReduceOp::PREMUL_SUM) return {};
  const auto* factor = static_cast<const c10d::NCCLPreMulSumSupplement*>(op.supplement_.get());
  if (factor == nullptr)
    embedding::refuse_collective("a reduction", group,
                                 InvalidArgument("PREMUL_SUM needs a factor"));
  return factor->tensor_factor.defined() ? factor->tensor_factor
                                         : at::scalar_tensor(factor->double_factor, at::kDouble);
}

Tensors flatten(const std::vector<Tensors>& lists) {
  Tensors all;
  for (const Tensors& list : lists) all.insert(all.end(), list.begin(), list.end());
  return all;
}

// What the profiler calls each.
const char* call_of(const c10d::AllgatherOptions&) { return "all_gather"; }
const char* call_of(const c10d::AllreduceOptions&) { return "all_reduce"; }
const char* call_of(const c10d::AllToAllOptions&) { return "all_to_all"; }
const char* call_of(const c10d::BarrierOptions&) { return "barrier"; }
const char* call_of(const c10d::BroadcastOptions&) { return "broadcast"; }
const char* call_of(const c10d::GatherOptions&) { return "gather"; }
const char* call_of(const c10d::ReduceOptions&) { return "reduce"; }
const char* call_of(const c10d::ReduceScatterOptions&) { return "reduce_scatter"; }
const char* call_of(const c10d::ScatterOptions&) { return "scatter"; }

}  // namespace

using C10dWork = TorchBackend::C10dWork;

TorchBackend::TorchBackend(const ProcessGroup& group, bool owns_group)
    : c10d::Backend(group.rank(), group.size()),
      // c10d's users keep the rank and size, so a group that has changed must not pass for this
      // one.
      group_(group.name(), rank_, size_),
      owns_group_(owns_group) {}

c10::intrusive_ptr<c10d::Backend::Options> TorchBackend::getBackendOptions() {
  const Duration of_group = Frontend::current().get(group_)->spec().timeout;
  return c10::make_intrusive<Options>(getBackendName(), resolve_timeout(timeout_, of_group));
}

c10d::ErrorType TorchBackend::getError() {
  const auto kind = group_.error();
  if (!kind) return c10d::ErrorType::SUCCESS;
  return *kind == ErrorKind::Timeout ? c10d::ErrorType::TIMEOUT : c10d::ErrorType::COMM_ERROR;
}

void TorchBackend::abort() {
  if (Frontend::current().resolve(group_.name())) group_.abort();
  shutdown();
}

void TorchBackend::shutdown() {
  Frontend& frontend = Frontend::current();
  const auto group = owns_group_ ? frontend.find(group_.name()) : nullptr;
  if (!group) return;
  // Messages that nobody waits for have no deadline.
  const Duration limit = resolve_timeout(timeout_, group->spec().timeout);
  with_standard_exceptions([&] { frontend.destroy({group}, limit); });
}

c10::intrusive_ptr<c10d::Backend> TorchBackend::split(const c10::intrusive_ptr<c10d::Store>& store,
                                                      const std::vector<int>& ranks,
                                                      const c10::intrusive_ptr<Options>& opts) {
  const auto self = std::ranges::find(ranks, rank_);
  if (self == ranks.end()) return {};
  const std::string name = "torch:" + opts->group_name;
  // Some versions of c10d ask once for each type of device.
  if (Frontend::current().find(name)) return c10::make_intrusive<TorchBackend>(name, true);
  const auto global_ranks =
      c10::fmap(ranks, [&](int rank) { return get_global_rank(group_, rank); });
  return with_standard_exceptions([&] {
    return new_torch_backend(store, static_cast<int>(self - ranks.begin()), global_ranks, name,
                             opts->timeout);
  });
}

bool TorchBackend::supportsCoalescing() const {
  // It makes batch_isend_irecv return one work for all. Only messages on GPUs need it, and programs
  // written for Gloo may count on a work for each.
  return at::detail::getCUDAHooks().hasCUDA();
}

void TorchBackend::startCoalescing() { coalesced_.emplace(); }

C10dWork TorchBackend::endCoalescing() {
  auto [works, messages, results] = std::exchange(coalesced_, std::nullopt).value();
  const at::NoGradGuard no_grad;
  const Duration limit = wait_timeout(messages);
  const auto start = [&, &ops = messages] {
    return batch_isend_irecv(ops, group_, limit == kDefaultTimeout ? timeout_ : kForever);
  };
  std::ranges::move(with_standard_exceptions(start), std::back_inserter(works));
  return c10::make_intrusive<TorchWork>(std::move(works), group_, std::move(results), limit);
}

Duration TorchBackend::wait_timeout(std::span<const P2POp> messages) const {
  // Gloo times a message from its wait, so programs post one long before they expect it. On a GPU
  // stream a wait does not block, and could not keep the time.
  const auto group = Frontend::current().get(group_.name());
  const auto is_on_cpu = [&](const P2POp& op) { return !group->is_on_stream(op.tensor.device()); };
  if (messages.empty() || !std::ranges::all_of(messages, is_on_cpu)) return kDefaultTimeout;
  return resolve_timeout(timeout_, group->spec().timeout);
}

const at::Tensor& TorchBackend::only(const Tensors& tensors, const char* call) const try {
  return dist_c10d::only(tensors);
} catch (const Error& error) {
  embedding::refuse_collective(call, group_, error);
}

template <class C10dOptions, class Fn, class... Args>
C10dWork TorchBackend::issue(const C10dOptions& opts, Tensors results, Fn call,
                             const Args&... arguments) {
  CallOptions options{.group = group_,
                      .async_op = opts.asyncOp,
                      .timeout = opts.timeout > kNoTimeout ? opts.timeout : timeout_,
                      .averages_integers = true};
  if constexpr (requires { opts.reduceOp; })
    options.premultiplier = premultiplier_of(opts.reduceOp, group_);
  // c10d lets its callers write any tensor, and its functional ops have gradients of their own.
  const at::NoGradGuard no_grad;
  const ProfilerEvent event(call_of(opts));
  const Work work = with_standard_exceptions([&] { return call(arguments..., options); });
  event.end_with(work);
  if (coalesced_) coalesced_->works.push_back(work);
  return c10::make_intrusive<TorchWork>(opts.asyncOp ? std::vector{work} : std::vector<Work>(),
                                        group_, std::move(results), kDefaultTimeout, event);
}

C10dWork TorchBackend::issue_message(P2POp::Kind kind, const Tensors& tensors,
                                     std::optional<Rank> peer, int tag) {
  const at::Tensor& tensor = dist_c10d::only(tensors);
  const P2POp message{kind, tensor, peer, tag};
  if (coalesced_) {
    coalesced_->messages.push_back(message);
    coalesced_->results.push_back(tensor);
    return {};
  }
  const at::NoGradGuard no_grad;
  const Duration limit = wait_timeout({&message, 1});
  const MessageOptions options{group_, tag, limit == kDefaultTimeout ? timeout_ : kForever};
  const ProfilerEvent event(kind == P2POp::Kind::Send ? "send" : "recv");
  const Work work = with_standard_exceptions([&] {
    return kind == P2POp::Kind::Send ? isend(tensor, *peer, options) : irecv(tensor, peer, options);
  });
  event.end_with(work);
  return c10::make_intrusive<TorchWork>(std::vector{work}, group_, tensors, limit, event);
}

C10dWork TorchBackend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) {
  return issue(opts, tensors, broadcast_multigpu, tensors, group_rank(opts.rootRank),
               opts.rootTensor);
}

C10dWork TorchBackend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) {
  return issue(opts, tensors, all_reduce_multigpu, tensors, from_c10d(opts.reduceOp));
}

C10dWork TorchBackend::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& opts) {
  return allreduce(tensors, opts);
}

C10dWork TorchBackend::allreduce_coalesced(Tensors& tensors,
                                           const c10d::AllreduceCoalescedOptions& opts) {
  return issue(opts, tensors, all_reduce_coalesced, tensors, from_c10d(opts.reduceOp));
}

C10dWork TorchBackend::reduce(Tensors& tensors, const c10d::ReduceOptions& opts) {
  return issue(opts, tensors, reduce_multigpu, tensors, group_rank(opts.rootRank),
               from_c10d(opts.reduceOp), opts.rootTensor);
}

C10dWork TorchBackend::allgather(TensorLists& outputs, Tensors& inputs,
                                 const c10d::AllgatherOptions& opts) {
  return issue(opts, flatten(outputs), all_gather_multigpu, outputs, inputs);
}

C10dWork TorchBackend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                       const c10d::AllgatherOptions& opts) {
  return issue(opts, {output}, all_gather_into_tensor, output, input);
}

C10dWork TorchBackend::allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                           const c10d::AllgatherOptions& opts) {
  return issue(opts, flatten(outputs), all_gather_coalesced, outputs, inputs);
}

C10dWork TorchBackend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                       const c10d::AllgatherOptions& opts) {
  return issue(opts, outputs, [&](const CallOptions& options) {
    return inputs.size() == 1 && outputs.size() == 1
               ? all_gather_into_tensor(outputs[0], inputs[0], options)
               : all_gather_into_tensor_coalesced(outputs, inputs, options);
  });
}

C10dWork TorchBackend::gather(TensorLists& outputs, Tensors& inputs,
                              const c10d::GatherOptions& opts) {
  const Tensors list = flatten(outputs);
  return issue(opts, list, [&](const CallOptions& options) {
    return dist_c10d::gather(only(inputs, "gather"), list, group_rank(opts.rootRank), options);
  });
}

C10dWork TorchBackend::scatter(Tensors& outputs, TensorLists& inputs,
                               const c10d::ScatterOptions& opts) {
  return issue(opts, outputs, [&](const CallOptions& options) {
    return dist_c10d::scatter(only(outputs, "scatter"), flatten(inputs), group_rank(opts.rootRank),
                              options);
  });
}

C10dWork TorchBackend::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                      const c10d::ReduceScatterOptions& opts) {
  return issue(opts, outputs, reduce_scatter_multigpu, outputs, inputs, from_c10d(opts.reduceOp));
}

C10dWork TorchBackend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                            const c10d::ReduceScatterOptions& opts) {
  return issue(opts, {output}, reduce_scatter_tensor, output, input, from_c10d(opts.reduceOp));
}

C10dWork TorchBackend::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                       const c10d::ReduceScatterOptions& opts) {
  return issue(opts, outputs, [&](const CallOptions& options) {
    const ReduceOp op = from_c10d(opts.reduceOp);
    return inputs.size() == 1 && outputs.size() == 1
               ? reduce_scatter_tensor(outputs[0], inputs[0], op, options)
               : dist_c10d::reduce_scatter_tensor_coalesced(outputs, inputs, op, options);
  });
}

C10dWork TorchBackend::alltoall_base(at::Tensor& output, at::Tensor& input,
                                     std::vector<int64_t>& output_splits,
                                     std::vector<int64_t>& input_splits,
                                     const c10d::AllToAllOptions& opts) {
  return issue(opts, {output}, dist_c10d::all_to_all_single, output, input, output_splits,
               input_splits);
}

C10dWork TorchBackend::alltoall(Tensors& outputs, Tensors& inputs,
                                const c10d::AllToAllOptions& opts) {
  return issue(opts, outputs, all_to_all, outputs, inputs);
}

C10dWork TorchBackend::send(Tensors& tensors, int dst, int tag) {
  return issue_message(P2POp::Kind::Send, tensors, group_rank(dst), tag);
}

C10dWork TorchBackend::recv(Tensors& tensors, int src, int tag) {
  return issue_message(P2POp::Kind::Receive, tensors, group_rank(src), tag);
}

C10dWork TorchBackend::recvAnysource(Tensors& tensors, int tag) {
  return issue_message(P2POp::Kind::Receive, tensors, std::nullopt, tag);
}

C10dWork TorchBackend::barrier(const c10d::BarrierOptions& opts) {
  return issue(opts, {}, dist_c10d::barrier);
}

void TorchBackend::monitoredBarrier(const c10d::BarrierOptions& opts, bool /*wait_all_ranks*/) {
  // To Gloo's, zero means that the others must be there already.
  c10d::BarrierOptions limited = opts;
  if (opts.timeout == kNoTimeout) limited.timeout = Duration(1);
  barrier(limited)->wait();
}

TorchProcessGroup::TorchProcessGroup(const c10::intrusive_ptr<c10d::Backend>& backend,
                                     const std::vector<c10::Device>& devices,
                                     c10::intrusive_ptr<c10d::Store> store,
                                     std::optional<c10::Device> bound_device)
    : c10d::ProcessGroup(std::move(store), backend->getRank(), backend->getSize()) {
  setDefaultBackend(CUSTOM);
  setBoundDeviceId(bound_device);
  for (const c10::Device device : devices) setBackend(device.type(), CUSTOM, backend);
}

}  // namespace dist_c10d
