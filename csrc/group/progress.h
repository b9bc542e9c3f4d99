#pragma once

#include <c10/util/FunctionRef.h>

#include <condition_variable>
#include <mutex>

#include "group/request.h"
#include "membership/watch.h"

namespace dist_c10d {

/// Moves a group's calls on the CPU along: its collectives one at a time, and its messages beside
/// them. Whoever waits drives them all, on its own thread. One helper thread drives what nobody is
/// waiting for.
class Progress {
 public:
  /// It must own the engine.
  class Owner {
   public:
    /// Sets `has_ended`, or deletes the request. No lock is held. Returns whether `after_ends` must
    /// follow.
    virtual bool end(Request& request) = 0;
    /// This thread has ended all that it took, so it may use the engine again.
    virtual void after_ends() {}
    virtual std::shared_ptr<void> keep_alive() = 0;

   protected:
    ~Owner() = default;
  };

  using Condition = c10::function_ref<bool()>;

  Progress(Owner& owner, CpuBackend& backend, Watch& watch)
      : owner_(owner), backend_(backend), watch_(watch) {}

  // These take a first step.

  /// `take_number` runs as the request joins the queue, so that numbers follow the queue's order.
  void post(CollectiveRequest& request, c10::function_ref<void()> take_number);
  /// They are all blocking, or there is one.
  void post(std::span<MessageRequest* const> requests);

  /// Drives until the condition holds, which must follow from requests' ends. An interpreter's
  /// interrupt fails the group, and is thrown on only then.
  void wait(Condition is_over);
  /// The same, but it gives up at `limit`, and an interrupt fails nothing.
  void wait_until(Condition is_over, Clock::time_point limit);
  /// Moves what can be moved now. Returns false, at once, if another thread is doing so.
  bool poll();
  /// Whether every collective up to this number is over.
  bool has_passed(int64_t number);
  /// Has the helper take over at once, for a call that is awaited in a way that drives nothing.
  void hurry();
  /// For a change that the backend knows nothing of.
  void wake() { backend_.doorbell().ring(); }

 private:
  using Requests = IntrusiveQueue<Request>;

  /// Advances up to this many times, but only until some request has ended. Returns a number that
  /// differs from last time if anything has happened.
  uint64_t drive(std::unique_lock<std::mutex> lock, int attempts);
  /// Lets go of the lock, after a post.
  void leave(std::unique_lock<std::mutex> lock, Requests& ended, bool is_blocking, bool was_idle);
  void start_helper();
  void drive_until(Condition is_over, bool is_waiter, bool is_interruptible,
                   Clock::time_point limit = Clock::time_point::max());
  void help();
  void end_all(Requests& ended, bool wakes_others);

  // These expect `mutex_` to be held.
  int first_attempts(bool is_blocking);
  void advance(Requests& ended, int attempts);
  void hand_over(Request& request, Requests& ended);
  void advance_collectives(Requests& ended);
  void take_messages(Messages& messages, Requests& ended);
  void abandon(Requests& ended);

  Owner& owner_;
  CpuBackend& backend_;
  Watch& watch_;

  std::mutex mutex_;
  Requests collectives_;
  /// The first of `collectives_` has begun.
  bool is_running_ = false;
  /// A collective has thrown. Until the owner has seen to that, the next must not begin.
  bool is_halted_ = false;
  bool is_abandoned_ = false;
  bool has_helper_ = false;
  int pending_ = 0;
  uint64_t ends_ = 0;
  std::optional<Clock::time_point> late_since_;

  /// Grows while some thread other than the helper is waiting.
  std::atomic<uint64_t> attention_ = 0;
  std::mutex nap_mutex_;
  std::condition_variable nap_;
  bool is_hurried_ = false;
};

}  // namespace dist_c10d
