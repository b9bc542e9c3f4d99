#pragma once

#include <ATen/core/ivalue.h>

#include "base/process.h"
#include "dist_c10d/work.h"
#include "group/call_info.h"
#include "membership/watch.h"

namespace dist_c10d {

/// What a `Work` refers to. It does not keep the group alive.
class PendingCall {
 public:
  using Future = c10::intrusive_ptr<c10::ivalue::Future>;

  struct Setup {
    CallInfo call;
    std::string group_name;
    std::shared_ptr<Watch> watch;
    Awaited awaited;
    Tensors results;
  };

  explicit PendingCall(Setup setup) : setup_(std::move(setup)) {}
  virtual ~PendingCall() = default;

  virtual void wait(Duration timeout) = 0;
  virtual bool is_completed() = 0;
  virtual Future future() = 0;

  const CallInfo& call() const { return setup_.call; }
  const Tensors& results() const { return setup_.results; }
  int source_rank() const { return source_rank_; }

 protected:
  void check_not_forked() const {
    if (fork_generation_ != fork_generation()) {
      raise({ErrorKind::GroupNotFound, "this process was forked, and the call is its parent's"});
    }
  }
  [[noreturn]] void raise(const Cause& cause) const {
    throw_error(cause.kind, setup_.call.error_prefix(setup_.group_name) + cause.detail);
  }
  /// Completes `future` with the results, or with the error.
  void settle(c10::ivalue::Future& future, const std::optional<Cause>& error) const {
    try {
      if (error) raise(*error);
    } catch (const Error&) {
      return future.setError(std::current_exception());
    }
    future.markCompleted(setup_.results);
  }

  const Setup setup_;
  int source_rank_ = -1;

 private:
  const unsigned fork_generation_ = fork_generation();
};

/// The cause for an interpreter's interrupt of one of this member's calls.
inline Cause interruption_of(const Watch& watch) {
  return {ErrorKind::Aborted, watch.self().name() + " was interrupted"};
}

}  // namespace dist_c10d
