#pragma once

#include <mutex>

#include "group/callback_queue.h"
#include "group/pending_call.h"
#include "group/request.h"

namespace dist_c10d {

class Group;

/// An asynchronous call on the CPU.
class CpuCall final : public PendingCall, public std::enable_shared_from_this<CpuCall> {
 public:
  CpuCall(Setup setup, std::weak_ptr<Group> group, std::shared_ptr<CallbackQueue> callbacks)
      : PendingCall(std::move(setup)), group_(std::move(group)), callbacks_(std::move(callbacks)) {}

  /// From here on nothing touches the call's tensors.
  void finish(std::optional<Cause> error, int source_rank, Request::Epilogue epilogue);

  void wait(Duration timeout) override;
  bool ends_within(Duration limit) override;
  bool is_completed() override;
  Future future() override;

 private:
  /// Runs the future's callbacks, which may make calls of their own and wait for them.
  void complete_future();
  void complete_future_in_turn();
  void run_epilogue();

  const std::weak_ptr<Group> group_;
  const std::shared_ptr<CallbackQueue> callbacks_;

  std::mutex mutex_;
  std::atomic<bool> is_finished_ = false;
  std::atomic<bool> was_awaited_ = false;
  std::optional<Cause> error_;
  std::atomic<Request::Epilogue> epilogue_ = nullptr;
  Future future_;
  std::atomic<bool> has_future_ = false;
};

}  // namespace dist_c10d
