#pragma once

#include <ATen/ThreadLocalState.h>
#include <ATen/record_function.h>

#include <mutex>
#include <torch/csrc/distributed/c10d/Types.hpp>

#include "dist_c10d/work.h"

namespace dist_c10d {

/// A call from its start to its end, as c10d's backends show theirs in the PyTorch profiler:
/// "dist_c10d:all_reduce" beside "gloo:all_reduce". With no profiler it does nothing.
class ProfilerEvent {
 public:
  ProfilerEvent() = default;
  explicit ProfilerEvent(const char* call) {
    auto callbacks = at::getStepCallbacksUnlessEmpty(at::RecordScope::USER_SCOPE);
    if (!callbacks) [[likely]]
      return;
    shared_ = std::make_shared<Shared>(*std::move(callbacks));
    shared_->record._setAsync();
    shared_->record.before(std::string("dist_c10d:") + call, c10::ArrayRef<const c10::IValue>());
  }

  void end_with(const Work& work) const {
    if (!shared_) return;
    work.get_future()->addCallback(
        at::wrapPropagateTLSState([event = *this](c10::ivalue::Future&) { event.end(); }));
  }
  /// A wait calls it too, since the future's callback may come after the profiler has stopped.
  void end() const {
    if (shared_) std::call_once(shared_->has_ended, [&] { shared_->record.end(); });
  }

 private:
  struct Shared {
    explicit Shared(at::StepCallbacks callbacks) : record(std::move(callbacks)) {}

    at::RecordFunction record;
    std::once_flag has_ended;
  };

  std::shared_ptr<Shared> shared_;
};

inline const char* call_of(const c10d::AllgatherOptions&) { return "all_gather"; }
inline const char* call_of(const c10d::AllreduceOptions&) { return "all_reduce"; }
inline const char* call_of(const c10d::AllToAllOptions&) { return "all_to_all"; }
inline const char* call_of(const c10d::BarrierOptions&) { return "barrier"; }
inline const char* call_of(const c10d::BroadcastOptions&) { return "broadcast"; }
inline const char* call_of(const c10d::GatherOptions&) { return "gather"; }
inline const char* call_of(const c10d::ReduceOptions&) { return "reduce"; }
inline const char* call_of(const c10d::ReduceScatterOptions&) { return "reduce_scatter"; }
inline const char* call_of(const c10d::ScatterOptions&) { return "scatter"; }

}  // namespace dist_c10d
