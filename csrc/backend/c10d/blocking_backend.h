#pragma once

#include <list>

#include "backend/c10d/adapter.h"

namespace dist_c10d {

/// Gives a foreign backend, whose calls on CPU tensors block, the interface of one that never does.
/// Such a call may never end, so it holds on to all that it uses.
class BlockingBackend final : public CpuBackend {
 public:
  explicit BlockingBackend(std::shared_ptr<Adapter> adapter)
      : CpuBackend({.is_foreign = true}, Polling::None), adapter_(std::move(adapter)) {}

  void post(const Collective& call) override;
  bool advance_collective() override;
  void post(Message& message, Messages& ended) override;
  void advance_messages(Messages& ended) override;
  uint64_t moves() const override { return moves_; }
  Doorbell& doorbell() override { return *doorbell_; }
  void before_sleep() override;
  void abandon(Messages& ended) override;

  // The adapter is the group's backend for GPUs too, and is told as that.
  void interrupt() override {}
  void close() override {}

 private:
  struct Result {
    int peer = kAnyPeer;
    std::exception_ptr failure;
    std::atomic<bool> is_there = false;
  };

  /// Returns a task that calls `fn`, and then fills in the result.
  std::function<void()> reporting_to(std::shared_ptr<Result> result, std::function<int()> fn) const;

  const std::shared_ptr<Adapter> adapter_;
  const std::shared_ptr<Doorbell> doorbell_ = std::make_shared<Doorbell>();
  uint64_t moves_ = 0;
  std::shared_ptr<Result> collective_;
  std::list<std::pair<Message*, std::shared_ptr<Result>>> messages_;

  /// A collective that this thread will run itself, since it has nothing else to do.
  std::atomic<std::thread::id> runner_;
  std::function<void()> runner_task_;
};

}  // namespace dist_c10d
