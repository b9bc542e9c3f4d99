#pragma once

#include <c10/util/FunctionRef.h>

#include "backend/backend.h"
#include "base/background.h"
#include "group/recorder.h"
#include "membership/watch.h"

namespace dist_c10d {

class CpuCall;

/// A call on the CPU, from when it is posted until it ends. That of a blocking call lies on its
/// caller's stack. One that has a `work` is on the heap, and is deleted when it ends.
struct Request {
  /// Takes the call's name and results.
  using Epilogue = void (*)(const char*, const std::vector<at::Tensor>&);

  explicit Request(const CallInfo& call) : call(call) {}
  Request(const Request&) = delete;
  virtual ~Request() = default;

  CallInfo call;
  /// Its caller waits for it straight after posting it.
  bool is_blocking = true;
  Request* next = nullptr;
  /// What is left for the thread that sees it end, since the engine's may not touch autograd's
  /// state. It may be set until then.
  Epilogue epilogue = nullptr;

  // The group's.
  std::shared_ptr<CpuCall> work;
  Recorder::Ticket ticket{};
  std::atomic<int>* in_flight = nullptr;

  // The progress engine's.
  bool is_pending = true;
  uint64_t alarm = 0;
  Clock::duration waited{};
  /// What it threw, if anything.
  std::exception_ptr exception;
  /// It was dropped because the group had failed.
  bool was_abandoned = false;
  /// The group rank that a received message came from.
  int source = kAnyPeer;

  std::optional<Cause> error;
  std::atomic<bool> has_ended = false;
};

struct CollectiveRequest : Request {
  using Request::Request;

  /// From its turn on, this is called until it returns true, or throws.
  virtual bool advance() = 0;
};

struct MessageRequest : Request, Message {
  MessageRequest(const CallInfo& call, const Message& message) : Request(call), Message(message) {}

  /// Runs once the message's bytes have moved.
  virtual void deliver() = 0;
};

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
  /// The short path, which needs no request: moves the message if nothing is pending, and it can go
  /// whole within a moment. Otherwise it does nothing.
  bool try_move(const Message& message);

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
  /// Once the group has ended, waits until the helper no longer keeps the owner alive.
  void dismiss_helper();
  /// For a change that the backend knows nothing of.
  void wake() { backend_.doorbell().ring(); }

 private:
  using Requests = IntrusiveQueue<Request>;

  /// Advances up to this many times, but only until some request has ended. Returns a number that
  /// differs from last time if anything has happened. It lets go of the lock.
  uint64_t drive(int attempts) RELEASE(mutex_);
  void start_helper();
  void drive_until(Condition is_over, bool is_waiter, bool is_interruptible,
                   Clock::time_point limit = Clock::time_point::max());
  void help();
  void end_all(Requests& ended, bool wakes_others) EXCLUDES(mutex_);

  int first_attempts(bool is_blocking) REQUIRES(mutex_);
  /// Whether the caller must start the helper, after a post.
  bool claim_helper(bool is_blocking) REQUIRES(mutex_) {
    return !is_blocking && pending_ != 0 && !std::exchange(has_helper_, true);
  }
  void advance(Requests& ended, int attempts) REQUIRES(mutex_);
  void hand_over(Request& request, Requests& ended) REQUIRES(mutex_);
  void advance_collectives(Requests& ended) REQUIRES(mutex_);
  void take_messages(Messages& messages, Requests& ended) REQUIRES(mutex_);
  void abandon(Requests& ended) REQUIRES(mutex_);

  Owner& owner_;
  CpuBackend& backend_;
  Watch& watch_;

  /// It also gives the backend one caller at a time.
  QuickMutex mutex_;
  Requests collectives_ GUARDED_BY(mutex_);
  /// The first of `collectives_` has begun.
  bool is_running_ GUARDED_BY(mutex_) = false;
  /// A collective has thrown. Until the owner has seen to that, the next must not begin.
  bool is_halted_ GUARDED_BY(mutex_) = false;
  bool is_abandoned_ GUARDED_BY(mutex_) = false;
  bool has_helper_ GUARDED_BY(mutex_) = false;
  int pending_ GUARDED_BY(mutex_) = 0;
  uint64_t ends_ GUARDED_BY(mutex_) = 0;
  std::optional<Clock::time_point> late_since_ GUARDED_BY(mutex_);

  /// Grows while some thread other than the helper is waiting.
  std::atomic<uint64_t> attention_ = 0;
  std::atomic<bool> is_hurried_ = false;
  Doorbell helper_doorbell_;
  const std::shared_ptr<WaitGroup> helpers_ = std::make_shared<WaitGroup>();
};

}  // namespace dist_c10d
