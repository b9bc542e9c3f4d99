#pragma once

#include "frontend/frontend.h"
#include "membership/url.h"
#include "serving/manifest.h"
#include "serving/order.h"

namespace dist_c10d {

/// Where the leader serves its store, if the options or the environment say.
std::optional<InitUrl> leader_address(const ShardedOptions& options);

/// What the leader and the followers of a set have in common: a shard, and groups in a frontend of
/// their own. Every rank takes each step, within `run_as_current`.
///
/// There is one way to recover from a failed group. All ranks leave all groups and join again, with
/// any replacements. Their shards find the new groups by name.
class ServingRank {
 public:
  /// How a step has ended. All ranks learn the same.
  struct Outcome {
    /// The first cause, if any rank raised.
    std::exception_ptr error;
    /// Every rank raised by itself, as the whole model would have.
    bool is_unanimous = false;
  };

  /// `check_wait` is as for `Frontend`.
  ServingRank(Manifest manifest, int rank, Store store, Duration timeout,
              std::function<void()> check_wait);

  void run_as_current(const std::function<void()>& steps) { frontend_->run_as_current(steps); }

  /// Creates the groups, and loads the shard if it has none.
  Outcome join();
  /// Runs the order, or resets the shard. It leaves the groups if the model's have failed.
  Outcome obey(Order order, c10::IValue& result);
  /// After any of the above has thrown. Returns the ranks that have died or are stuck.
  std::vector<int> leave(const std::string& reason);

  bool has_joined() const { return has_joined_; }
  const ModelInterface& interface() const { return interface_; }
  /// Carries orders and outcomes. It outlives a failure of the model's own groups.
  const ProcessGroup& control() const { return control_; }
  std::optional<c10::Device> gpu() const { return gpu_; }

 private:
  void load();
  Outcome agree_on(c10::function_ref<void()> step);
  std::vector<std::shared_ptr<Group>> groups_of_model() const;
  bool has_a_group_failed() const;

  const Manifest manifest_;
  const int rank_;
  const Store store_;
  const Duration timeout_;
  const std::shared_ptr<Frontend> frontend_;
  /// It has the set's id, so that followers with another set are refused.
  const ProcessGroup control_;
  const at::Tensor votes_;

  bool has_joined_ = false;
  std::optional<c10::Device> gpu_;
  /// Constant from the first load.
  ModelInterface interface_;
  bool has_interface_ = false;
  decltype(embedding::Shard::run) run_;
};

}  // namespace dist_c10d
