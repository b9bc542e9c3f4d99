#pragma once

#include <mutex>

#include "group/pending_call.h"

namespace dist_c10d {

class Group;

/// An asynchronous call on the CPU.
class CpuCall final : public PendingCall {
 public:
  CpuCall(Setup setup, std::weak_ptr<Group> group)
      : PendingCall(std::move(setup)), group_(std::move(group)) {}

  /// From here on nothing touches the call's tensors. Returns whether `complete_future` must
  /// follow.
  bool finish(std::optional<Cause> error, int source_rank);
  /// Runs the future's callbacks, which may make calls of their own and wait for them.
  void complete_future() { settle(*future_, error_); }

  void wait(Duration timeout) override;
  bool ends_within(Duration limit) override;
  bool is_completed() override;
  Future future() override;

 private:
  const std::weak_ptr<Group> group_;

  std::mutex mutex_;
  std::atomic<bool> is_finished_ = false;
  std::optional<Cause> error_;
  Future future_;
  std::atomic<bool> has_future_ = false;
};

}  // namespace dist_c10d
