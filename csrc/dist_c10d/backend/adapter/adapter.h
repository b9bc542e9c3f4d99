#pragma once

#include <mutex>

#include "dist_c10d/backend/backend.h"
#include "dist_c10d/base/member.h"
#include "dist_c10d/interop.h"

namespace dist_c10d {

/// Runs calls on one of c10d's groups: NCCL, MPI, or an adopted or registered one. It asks only for
/// the oldest and plainest methods, and makes up for what they lack where that is exact.
class Adapter final : public Backend {
 public:
  struct Options {
    Members members;
    int rank = 0;
    /// NCCL ignores tags and lacks some calls. Its errors fail the group.
    bool is_nccl = false;
    /// Compare the members' calls before each one.
    bool check_calls = false;
    /// Whether aborting and shutting down are ours to do.
    bool owned = true;
  };

  Adapter(const TorchGroup& target, Options options);
  /// `make` runs at the first call.
  Adapter(std::function<TorchGroup()> make, Options options);

  Ticks run(const Collective& call) override;
  void post(const Message& message, MessageCallback done) override;
  std::optional<int> try_transfer(const Message& message) override;
  void interrupt() override;
  void close() override;

 private:
  void set_target(const TorchGroup& target);
  c10::intrusive_ptr<c10d::ProcessGroup> target();
  /// Where the adapter's own small tensors live.
  at::Device control_device() const { return options_.is_nccl ? at::kCUDA : at::kCPU; }
  void compare_calls(c10d::ProcessGroup& group, const Collective& call) const;
  c10::intrusive_ptr<c10d::Work> start(const Message& message);

  const Options options_;
  std::mutex mutex_;
  std::function<TorchGroup()> make_;
  std::optional<TorchGroup> target_;
  c10::intrusive_ptr<c10d::ProcessGroup> group_;
};

}  // namespace dist_c10d
