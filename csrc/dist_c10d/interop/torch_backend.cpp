#include "dist_c10d/interop/torch_backend.h"

#include "dist_c10d/base/waiting.h"
#include "dist_c10d/frontend/frontend.h"
#include "dist_c10d/messages.h"
#include "dist_c10d/setup.h"

namespace dist_c10d {
namespace {

class TorchWork final : public c10d::Work {
 public:
  TorchWork(dist_c10d::Work work, ProcessGroup group, Tensors results)
      : work_(std::move(work)), group_(std::move(group)), results_(std::move(results)) {}

  bool isCompleted() override { return work_.is_completed(); }
  bool isSuccess() const override { return !exception(); }
  void synchronize() override { wait(kNoTimeout); }
  void abort() override { group_.abort(); }

  bool wait(Duration timeout) override {
    with_standard_exceptions([&] { work_.wait(timeout > kNoTimeout ? timeout : kDefaultTimeout); });
    c10d::Work::synchronize();  // Tells c10d's functional collectives that this was waited for.
    return true;
  }

  std::exception_ptr exception() const override {
    return work_.is_completed() ? work_.get_future()->exception_ptr() : nullptr;
  }

  int sourceRank() const override {
    const int source = with_standard_exceptions([&] { return work_.source_rank(); });
    return source < 0 ? source : get_group_rank(group_, source);
  }

  Tensors result() override {
    wait(kNoTimeout);
    return results_;
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    // A blocking call has no future of its own.
    if (!work_.is_completed() || exception()) return work_.get_future();
    work_.wait();
    std::vector<c10::Device> devices;
    if (!results_.empty() && results_[0].is_cuda()) devices.push_back(results_[0].device());
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), devices);
    future->markCompleted(results_);
    return future;
  }

 private:
  dist_c10d::Work work_;
  ProcessGroup group_;
  Tensors results_;
};

ReduceOp from_c10d(const c10d::ReduceOp& op) {
  if (op.op_ > c10d::ReduceOp::BXOR) throw Unavailable("dist_c10d has no PREMUL_SUM");
  return static_cast<ReduceOp>(op.op_);
}

template <class T>
const T& only(const std::vector<T>& items) {
  if (items.size() != 1)
    throw InvalidArgument("expected a list of one item, not of ", items.size());
  return items[0];
}

Tensors flatten(const std::vector<Tensors>& lists) {
  Tensors all;
  for (const Tensors& list : lists) all.insert(all.end(), list.begin(), list.end());
  return all;
}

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
  if (Frontend::current().find(group_.name())) group_.abort();
  shutdown();
}

void TorchBackend::shutdown() {
  if (owns_group_) with_standard_exceptions([&] { group_.shutdown(); });
}

template <class C10dOptions, class MakeCall>
C10dWork TorchBackend::issue(const C10dOptions& opts, Tensors results, MakeCall make_call) const {
  const CallOptions options{group_, opts.asyncOp,
                            opts.timeout > kNoTimeout ? opts.timeout : timeout_};
  // c10d lets its callers write any tensor, and its functional ops have gradients of their own.
  const at::NoGradGuard no_grad;
  return c10::make_intrusive<TorchWork>(
      with_standard_exceptions([&] { return make_call(options); }), group_, std::move(results));
}

template <class MakeCall>
C10dWork TorchBackend::issue_message(const Tensors& tensors, int tag, MakeCall make_call) const {
  const at::NoGradGuard no_grad;
  return c10::make_intrusive<TorchWork>(
      make_call(only(tensors), MessageOptions{group_, tag, timeout_}), group_, tensors);
}

C10dWork TorchBackend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) {
  return issue(opts, tensors, [&](const CallOptions& options) {
    const Rank root = group_rank(opts.rootRank);
    return tensors.size() == 1 ? dist_c10d::broadcast(tensors[0], root, options)
                               : broadcast_multigpu(tensors, root, opts.rootTensor, options);
  });
}

C10dWork TorchBackend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) {
  return issue(opts, tensors, [&](const CallOptions& options) {
    return all_reduce_multigpu(tensors, from_c10d(opts.reduceOp), options);
  });
}

C10dWork TorchBackend::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& opts) {
  return allreduce(tensors, opts);
}

C10dWork TorchBackend::allreduce_coalesced(Tensors& tensors,
                                           const c10d::AllreduceCoalescedOptions& opts) {
  return issue(opts, tensors, [&](const CallOptions& options) {
    return all_reduce_coalesced(tensors, from_c10d(opts.reduceOp), options);
  });
}

C10dWork TorchBackend::reduce(Tensors& tensors, const c10d::ReduceOptions& opts) {
  return issue(opts, tensors, [&](const CallOptions& options) {
    return reduce_multigpu(tensors, group_rank(opts.rootRank), from_c10d(opts.reduceOp),
                           opts.rootTensor, options);
  });
}

C10dWork TorchBackend::allgather(TensorLists& outputs, Tensors& inputs,
                                 const c10d::AllgatherOptions& opts) {
  return issue(opts, flatten(outputs), [&](const CallOptions& options) {
    return all_gather_multigpu(outputs, inputs, options);
  });
}

C10dWork TorchBackend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                       const c10d::AllgatherOptions& opts) {
  return issue(opts, {output}, [&](const CallOptions& options) {
    return all_gather_into_tensor(output, input, options);
  });
}

C10dWork TorchBackend::allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                           const c10d::AllgatherOptions& opts) {
  return issue(opts, flatten(outputs), [&](const CallOptions& options) {
    return all_gather_coalesced(outputs, inputs, options);
  });
}

C10dWork TorchBackend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                       const c10d::AllgatherOptions& opts) {
  return issue(opts, outputs, [&](const CallOptions& options) {
    return inputs.size() == 1 ? all_gather_into_tensor(only(outputs), inputs[0], options)
                              : all_gather_into_tensor_coalesced(outputs, inputs, options);
  });
}

C10dWork TorchBackend::gather(TensorLists& outputs, Tensors& inputs,
                              const c10d::GatherOptions& opts) {
  const Tensors list = flatten(outputs);
  return issue(opts, list, [&](const CallOptions& options) {
    return dist_c10d::gather(only(inputs), list, group_rank(opts.rootRank), options);
  });
}

C10dWork TorchBackend::scatter(Tensors& outputs, TensorLists& inputs,
                               const c10d::ScatterOptions& opts) {
  return issue(opts, outputs, [&](const CallOptions& options) {
    return dist_c10d::scatter(only(outputs), flatten(inputs), group_rank(opts.rootRank), options);
  });
}

C10dWork TorchBackend::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                      const c10d::ReduceScatterOptions& opts) {
  return issue(opts, outputs, [&](const CallOptions& options) {
    return reduce_scatter_multigpu(outputs, inputs, from_c10d(opts.reduceOp), options);
  });
}

C10dWork TorchBackend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                            const c10d::ReduceScatterOptions& opts) {
  return issue(opts, {output}, [&](const CallOptions& options) {
    return reduce_scatter_tensor(output, input, from_c10d(opts.reduceOp), options);
  });
}

C10dWork TorchBackend::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                       const c10d::ReduceScatterOptions& opts) {
  return issue(opts, outputs, [&](const CallOptions& options) {
    const ReduceOp op = from_c10d(opts.reduceOp);
    return inputs.size() == 1
               ? reduce_scatter_tensor(only(outputs), inputs[0], op, options)
               : dist_c10d::reduce_scatter_tensor_coalesced(outputs, inputs, op, options);
  });
}

C10dWork TorchBackend::alltoall_base(at::Tensor& output, at::Tensor& input,
                                     std::vector<int64_t>& output_splits,
                                     std::vector<int64_t>& input_splits,
                                     const c10d::AllToAllOptions& opts) {
  return issue(opts, {output}, [&](const CallOptions& options) {
    return dist_c10d::all_to_all_single(output, input, output_splits, input_splits, options);
  });
}

C10dWork TorchBackend::alltoall(Tensors& outputs, Tensors& inputs,
                                const c10d::AllToAllOptions& opts) {
  return issue(opts, outputs,
               [&](const CallOptions& options) { return all_to_all(outputs, inputs, options); });
}

C10dWork TorchBackend::send(Tensors& tensors, int dst, int tag) {
  return issue_message(tensors, tag, [&](const auto& tensor, const auto& options) {
    return isend(tensor, group_rank(dst), options);
  });
}

C10dWork TorchBackend::recv(Tensors& tensors, int src, int tag) {
  return issue_message(tensors, tag, [&](const auto& tensor, const auto& options) {
    return irecv(tensor, group_rank(src), options);
  });
}

C10dWork TorchBackend::recvAnysource(Tensors& tensors, int tag) {
  return issue_message(tensors, tag, [&](const auto& tensor, const auto& options) {
    return irecv(tensor, std::nullopt, options);
  });
}

C10dWork TorchBackend::barrier(const c10d::BarrierOptions& opts) {
  return issue(opts, {}, [](const CallOptions& options) { return dist_c10d::barrier(options); });
}

void TorchBackend::monitoredBarrier(const c10d::BarrierOptions& opts, bool /*wait_all_ranks*/) {
  barrier(opts)->wait();
}

}  // namespace dist_c10d
