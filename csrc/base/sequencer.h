#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <mutex>

#include "base/background.h"

namespace dist_c10d {

/// Gives out turns one at a time, in order. A caller that finds it idle takes its turn on its own
/// thread, for two atomic operations; queued turns run in the background.
class Sequencer {
 public:
  bool try_take_turn() {
    int idle = 0;
    return turns_.compare_exchange_strong(idle, 1);
  }

  /// `task` must call `end_turn`.
  void enqueue(std::function<void()> task) {
    {
      const std::lock_guard lock(mutex_);
      queue_.push_back(std::move(task));
    }
    if (turns_.fetch_add(1) == 0) start_next();
  }

  void end_turn() {
    if (turns_.fetch_sub(1) > 1) start_next();
  }

  /// The turn in progress, and those queued.
  int turns() const { return turns_; }

 private:
  void start_next() {
    std::unique_lock lock(mutex_);
    auto task = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    run_in_background(std::move(task));
  }

  std::atomic<int> turns_ = 0;
  std::mutex mutex_;
  std::deque<std::function<void()>> queue_;
};

}  // namespace dist_c10d
