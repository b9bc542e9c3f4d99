#pragma once

#include "backend/backend.h"
#include "backend/c10d/communicators.h"
#include "backend/launch_ledger.h"

namespace dist_c10d {

/// Runs calls on c10d's groups: NCCL, MPI, or an adopted or registered one. It uses what the
/// backend is declared to be capable of, and makes up for the rest where that is exact.
class Adapter final : public GpuBackend {
 public:
  struct Options {
    Members members;
    int rank = 0;
    Capabilities can;
    /// The tree over which launches are compared, as `LaunchLedger` takes it.
    std::vector<int> parents;
    /// Start no collective before the members' calls have been compared.
    bool check_calls = false;
    bool high_priority_stream = false;
    /// Whether aborting and shutting down are ours to do.
    bool owned = true;
  };

  /// Over a foreign group, which takes every call.
  Adapter(const TorchGroup& target, const Options& options);
  /// Over communicators of its own, whose errors fail the group.
  Adapter(CommunicatorFactory factory, const Options& options);

  /// On CPU tensors it blocks.
  void run(c10::ArrayRef<Collective> calls) override;
  bool coalesces() const override { return options_.can.coalescing; }
  bool premultiplies(c10::ScalarType dtype) const override;
  void synchronize(c10::Device device) override;
  /// Returns a function that blocks until the message has ended, and gives its other end.
  std::function<int()> start_on_cpu(const Message& message);
  void interrupt() override;
  void close() override;

  void start(std::function<void()> check_group) override { check_group_ = std::move(check_group); }
  void check_can(std::optional<ReduceOp> op, c10::Device device) override;
  void check_can(const Message& message, c10::Device device) override;
  bool members_share_a_gpu() const override { return communicators_->members_share_a_gpu(); }
  std::optional<c10::Device> home() override { return communicators_->first_device(); }
  c10::Stream stream_for(int peer, c10::Device device) override {
    return communicators_->stream(peer, device);
  }
  int launch(c10::ArrayRef<Message> messages) override;
  void check_launched(int peer, c10::Device device) override;
  LaunchLedger& ledger() override { return ledger_; }

 private:
  /// Calls `fn` with the c10d group for this peer, and turns its exceptions into ours.
  template <class Fn>
  auto on_group(int peer, c10::Device device, Fn fn);
  std::shared_ptr<Communicator> communicator(int peer, c10::Device device);
  void check_connected_unless_eager(int peer, c10::Device device);
  c10::Device device_of(const Collective& call);
  /// For a foreign backend, whose members have no links.
  void compare_calls(const Collective& call);
  void wait_until(const std::function<bool()>& is_done, c10::Device device);

  const Options options_;
  const std::shared_ptr<Communicator> foreign_;
  const std::shared_ptr<Communicators> communicators_;
  LaunchLedger ledger_{options_.members, options_.rank, options_.parents};
  std::function<void()> check_group_;
};

}  // namespace dist_c10d
