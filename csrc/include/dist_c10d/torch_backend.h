#pragma once

#include <span>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "dist_c10d/collectives.h"
#include "dist_c10d/messages.h"

namespace dist_c10d {

/// One of our groups as a c10d backend. Each method is the in-place call of the same meaning, with
/// Gloo's rules for waiting and NCCL's average of integers.
class DIST_C10D_API TorchBackend final : public c10d::Backend {
 public:
  using C10dWork = c10::intrusive_ptr<c10d::Work>;
  using TensorLists = std::vector<Tensors>;

  /// With `owns_group`, shutting down destroys the group.
  TorchBackend(const ProcessGroup& group, bool owns_group);

  const std::string getBackendName() const override { return "dist_c10d"; }
  c10::intrusive_ptr<Options> getBackendOptions() override;
  void setTimeout(Duration timeout) override { timeout_ = timeout; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return group_.stats().calls; }
  c10d::ErrorType getError() override;
  void abort() override;
  void shutdown() override;

  bool supportsSplitting() const override { return true; }
  /// Only members need to call it.
  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                          const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& opts) override;

  bool supportsCoalescing() const override;
  /// Until the end, messages are held back, to start as one batch. Collectives start at once.
  void startCoalescing() override;
  C10dWork endCoalescing() override;

  C10dWork broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) override;
  C10dWork allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) override;
  C10dWork allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& opts) override;
  C10dWork allreduce_coalesced(Tensors& tensors,
                               const c10d::AllreduceCoalescedOptions& opts) override;
  C10dWork reduce(Tensors& tensors, const c10d::ReduceOptions& opts) override;
  C10dWork allgather(TensorLists& outputs, Tensors& inputs,
                     const c10d::AllgatherOptions& opts) override;
  C10dWork _allgather_base(at::Tensor& output, at::Tensor& input,
                           const c10d::AllgatherOptions& opts) override;
  C10dWork allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                               const c10d::AllgatherOptions& opts) override;
  C10dWork allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                           const c10d::AllgatherOptions& opts) override;
  C10dWork gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& opts) override;
  C10dWork scatter(Tensors& outputs, TensorLists& inputs,
                   const c10d::ScatterOptions& opts) override;
  C10dWork reduce_scatter(Tensors& outputs, TensorLists& inputs,
                          const c10d::ReduceScatterOptions& opts) override;
  C10dWork _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                const c10d::ReduceScatterOptions& opts) override;
  C10dWork reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                           const c10d::ReduceScatterOptions& opts) override;
  C10dWork alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_splits,
                         std::vector<int64_t>& input_splits,
                         const c10d::AllToAllOptions& opts) override;
  C10dWork alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& opts) override;
  C10dWork send(Tensors& tensors, int dst, int tag) override;
  C10dWork recv(Tensors& tensors, int src, int tag) override;
  C10dWork recvAnysource(Tensors& tensors, int tag) override;
  C10dWork barrier(const c10d::BarrierOptions& opts) override;
  void monitoredBarrier(const c10d::BarrierOptions& opts, bool wait_all_ranks) override;

 private:
  /// Makes `call(arguments..., options)` as c10d's options ask. `results` are what its work and
  /// future give.
  template <class C10dOptions, class Fn, class... Args>
  C10dWork issue(const C10dOptions& opts, Tensors results, Fn call, const Args&... arguments);
  C10dWork issue_message(P2POp::Kind kind, const Tensors& tensors, std::optional<Rank> peer,
                         int tag);
  /// The single item of a list that `call` was given. Otherwise refuses the call.
  const at::Tensor& only(const Tensors& tensors, const char* call) const;
  /// How long a wait for these messages may take; zero if they have deadlines of their own.
  Duration wait_timeout(std::span<const P2POp> messages) const;

  struct Coalesced {
    std::vector<Work> works;
    std::vector<P2POp> messages;
    Tensors results;
  };

  const ProcessGroup group_;
  const bool owns_group_;
  Duration timeout_ = kDefaultTimeout;
  std::optional<Coalesced> coalesced_;
};

/// A c10d group that goes by its backend's name, where c10d's own class would say "custom".
class DIST_C10D_API TorchProcessGroup final : public c10d::ProcessGroup {
 public:
  TorchProcessGroup(const c10::intrusive_ptr<c10d::Backend>& backend,
                    const std::vector<c10::Device>& devices = {at::kCPU, at::kCUDA},
                    c10::intrusive_ptr<c10d::Store> store = {},
                    std::optional<c10::Device> bound_device = {});

  const std::string getBackendName() const override {
    return getDefaultBackend()->getBackendName();
  }
};

}  // namespace dist_c10d
