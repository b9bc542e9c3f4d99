#pragma once

#include <condition_variable>
#include <mutex>

#include "group/pending_call.h"

namespace dist_c10d {

/// A call that another thread carries out.
class CpuCall final : public PendingCall {
 public:
  /// With `may_never_end`, the backend may not end the call when the group fails, so waiting must
  /// not depend on that.
  CpuCall(Setup setup, bool may_never_end)
      : PendingCall(std::move(setup)), may_never_end_(may_never_end) {}

  /// From here on nothing touches the call's tensors. `complete_future` must follow.
  void finish(std::optional<Cause> error, int source_rank = -1);
  /// Runs the future's callbacks, which may make calls of their own and wait for them.
  void complete_future();
  bool owes_future();

  void wait(Duration timeout) override;
  bool is_completed() override;
  Future future() override;

 private:
  void wait_until_finished(Duration timeout);
  /// Returns false if the slice passed first.
  bool wait_a_slice();

  const bool may_never_end_;

  std::mutex mutex_;
  std::condition_variable finished_;
  bool is_finished_ = false;
  std::optional<Cause> error_;
  Future future_;
  bool future_is_owed_ = false;
};

}  // namespace dist_c10d
