// libtorch has no way to test one of Gloo's transfers, only to wait for it. So threads do that.
#pragma once

#include <list>
#include <mutex>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "transport/transport.h"

namespace dist_c10d {

/// Transfers that are waited for together.
struct Batch {
  enum class State : uint8_t { Idle, Pending, Over };

  /// With the peer of each. Once they are destroyed, Gloo touches none of their bytes.
  std::vector<std::pair<int, c10::intrusive_ptr<c10d::Work>>> transfers;
  std::optional<Disconnected> failure;
  std::atomic<State> state = State::Idle;
};

class Completions {
 public:
  /// Waits in the background, and then sets the batch's state and rings the doorbell.
  void watch(Batch& batch);
  /// Runs a task that makes waits of its own.
  void run(std::function<void()> task);
  /// Throws if the transfer failed, or was aborted.
  void wait(c10d::Work& transfer);
  /// Ends present and future waits, and returns when their threads have finished.
  void abort();

  Doorbell& doorbell() { return doorbell_; }

 private:
  Doorbell doorbell_;
  std::atomic<int> running_ = 0;
  std::mutex mutex_;
  std::list<c10d::Work*> awaited_;
  bool is_aborted_ = false;
};

}  // namespace dist_c10d
