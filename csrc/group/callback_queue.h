#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>

#include "base/mutex.h"
#include "base/waiting.h"

namespace dist_c10d {

/// Completes futures, and so runs their callbacks, in the order of their numbers and on one thread.
///
/// A callback may wait for a later future, and libtorch does not say when one does. So if it
/// stalls, another thread overtakes it. The calls that later callbacks make are then held back
/// until it has returned, which keeps their order the same on every member.
class CallbackQueue : public std::enable_shared_from_this<CallbackQueue> {
 public:
  /// Callbacks of messages have no order that members share, so they hold nothing back.
  explicit CallbackQueue(bool orders_calls) : orders_calls_(orders_calls) {}

  /// Keeps a place for a future whose call has not ended.
  void expect(int64_t number);
  /// Runs `complete` in its turn, on another thread. With the number 0, after all that came before.
  void add(int64_t number, std::function<void()> complete);
  /// Whether the caller may complete this future itself, being next or else willing to overtake.
  bool lets_through(int64_t number, bool must_overtake);

  /// Comes before each call on the queue's group. On a callback's thread, it waits for the earlier
  /// callbacks, whichever group they belong to.
  void wait_for_turn(bool is_collective, Duration timeout) {
    if (may_hold_back()) [[unlikely]]
      hold_back(is_collective, timeout);
  }
  static bool may_hold_back() { return queues_out_of_order_.load(std::memory_order_relaxed) != 0; }

 private:
  struct Waiting {
    Clock::time_point since = Clock::now();
    /// Empty until its call has ended.
    std::function<void()> complete;
  };

  void hold_back(bool is_collective, Duration timeout);
  void hold_back_callback(int64_t number, bool is_collective, Duration timeout);
  void hold_back_outsider();
  void run();
  void supervise();

  bool has_ended_call() const REQUIRES(mutex_) {
    return !waiting_.empty() && waiting_.begin()->second.complete;
  }
  bool may_start_next() const REQUIRES(mutex_);
  int64_t oldest() const REQUIRES(mutex_);
  void note_completion(int64_t number) REQUIRES(mutex_);
  /// Returns whether a thread could be had for it.
  bool start(void (CallbackQueue::*task)());
  void supervise_if_needed() REQUIRES(mutex_);

  static inline std::atomic<int> queues_out_of_order_ = 0;

  const bool orders_calls_;
  Mutex mutex_;
  CondVar has_changed_;
  std::map<int64_t, Waiting> waiting_ GUARDED_BY(mutex_);
  /// With whether each has lost its turn, because another thread's collective would wait no longer.
  std::map<int64_t, bool> running_ GUARDED_BY(mutex_);
  int64_t newest_added_ GUARDED_BY(mutex_) = 0;
  int64_t newest_completed_ GUARDED_BY(mutex_) = 0;
  bool is_out_of_order_ GUARDED_BY(mutex_) = false;
  Clock::time_point last_started_ GUARDED_BY(mutex_);
  int runners_ GUARDED_BY(mutex_) = 0;
  bool is_supervised_ GUARDED_BY(mutex_) = false;
};

}  // namespace dist_c10d
