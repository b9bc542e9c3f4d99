#pragma once

#include "backend/backend.h"
#include "backend/c10d/communicators.h"

namespace dist_c10d {

/// Runs calls on c10d's groups: NCCL, MPI, or an adopted or registered one. It uses what the
/// backend is declared to be capable of, and makes up for the rest where that is exact.
class Adapter final : public GpuBackend {
 public:
  struct Options {
    Members members;
    int rank = 0;
    Capabilities can;
    /// Compare the members' calls before each one.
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

 private:
  /// Calls `fn` with the c10d group for this peer, and turns its exceptions into ours.
  template <class Fn>
  auto on_group(int peer, c10::Device device, Fn fn);
  std::shared_ptr<Communicator> communicator(int peer, c10::Device device);
  void check_connected_unless_eager(int peer, c10::Device device);
  c10::Device device_of(const Collective& call);
  void compare_calls(const Collective& call, c10::Device device);

  const Options options_;
  const std::shared_ptr<Communicator> foreign_;
  const std::shared_ptr<Communicators> communicators_;
  std::function<void()> check_group_;
};

}  // namespace dist_c10d
