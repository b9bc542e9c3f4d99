#pragma once

#include <ATen/core/ivalue.h>
#include <c10/core/Event.h>

#include <condition_variable>
#include <mutex>

#include "dist_c10d/monitor/watch.h"
#include "dist_c10d/trace/call_info.h"
#include "dist_c10d/work.h"

namespace dist_c10d {

/// What a `Work` refers to. It does not keep the group alive.
class PendingCall {
 public:
  struct Setup {
    CallInfo call;
    std::string group_name;
    std::shared_ptr<Watch> watch;
    Awaited awaited;
    /// The backend may not end the call when the group fails, so waiting must not depend on that.
    bool may_never_end = false;
    Tensors results;
  };

  explicit PendingCall(Setup setup);

  /// From here on nothing touches the call's tensors. `complete_future` must follow.
  void finish(std::optional<Cause> error, int source_rank = -1);
  /// For a call that was launched on a GPU stream.
  void finish_at(const c10::Stream& stream, int source_rank);
  /// Runs the future's callbacks, which may make calls of their own and wait for them.
  void complete_future();
  bool owes_future();

  void wait(Duration timeout);
  bool is_completed();
  c10::intrusive_ptr<c10::ivalue::Future> future();
  const CallInfo& call() const { return setup_.call; }
  const Tensors& results() const { return setup_.results; }
  int source_rank() const { return source_rank_; }

 private:
  void check_not_forked() const;
  void wait_for_host(Duration timeout);
  void wait_for_device(Duration timeout);
  /// Returns false if the slice passed first.
  bool wait_a_slice();
  void settle(c10::ivalue::Future& future) const;
  [[noreturn]] void raise(const Cause& cause) const;

  const Setup setup_;
  const unsigned fork_generation_;

  std::mutex mutex_;
  std::condition_variable finished_;
  bool is_finished_ = false;
  std::optional<Cause> error_;
  int source_rank_ = -1;
  std::optional<c10::Stream> stream_;
  std::optional<c10::Event> event_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
  bool future_is_owed_ = false;
};

/// The cause for a host's interrupt of one of this member's calls.
inline Cause interruption_of(const Watch& watch) {
  return {ErrorKind::Aborted, watch.self().name() + " was interrupted"};
}

}  // namespace dist_c10d
