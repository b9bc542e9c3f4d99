#pragma once

#include <ATen/core/ivalue.h>
#include <ATen/core/jit_type.h>

#include "base/process.h"
#include "dist_c10d/work.h"
#include "group/recorder.h"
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
  /// Neither the limit nor an interrupt fails the group.
  virtual bool ends_within(Duration limit) = 0;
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
  /// Bounds a wait that has a timeout of its own.
  std::optional<ScopedAlarm> alarm_for(Duration timeout) const {
    if (timeout == kDefaultTimeout) return std::nullopt;
    return std::make_optional<ScopedAlarm>(*setup_.watch, setup_.awaited,
                                           resolve_timeout(timeout, {}));
  }
  /// One that orders its users' streams on the results' GPUs.
  Future new_future() const {
    std::vector<c10::Device> gpus;
    for (const at::Tensor& result : results()) {
      if (!result.is_cpu()) gpus.push_back(result.device());
    }
    return c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::move(gpus));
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

}  // namespace dist_c10d
