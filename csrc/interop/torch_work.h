#pragma once

#include <ATen/ThreadLocalState.h>
#include <ATen/record_function.h>

#include <algorithm>
#include <mutex>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "base/text.h"
#include "base/waiting.h"
#include "dist_c10d/setup.h"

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

/// Our works as one of c10d's. A blocking call has none, and a batch has several.
class TorchWork final : public c10d::Work {
 public:
  /// `wait_timeout` is for works with no deadline of their own: a wait that is given no timeout
  /// fails the group after this one.
  TorchWork(std::vector<dist_c10d::Work> works, ProcessGroup group, Tensors results,
            Duration wait_timeout, ProfilerEvent event = {})
      : works_(std::move(works)),
        group_(std::move(group)),
        results_(std::move(results)),
        wait_timeout_(wait_timeout),
        event_(std::move(event)) {}

  bool isCompleted() override { return has_ended(); }
  bool isSuccess() const override { return !exception(); }
  void synchronize() override { wait(kNoTimeout); }
  void abort() override { group_.abort(); }
  /// If `timeout` passes, this throws `Timeout`, but the call carries on.
  bool wait(Duration timeout) override {
    with_standard_exceptions([&] { timeout > kNoTimeout ? finish_within(timeout) : finish(); });
    event_.end();
    c10d::Work::synchronize();  // Tells c10d's functional collectives that this was waited for.
    return true;
  }

  std::exception_ptr exception() const override {
    try {
      if (has_ended()) wait_all(works_);
    } catch (const Error&) {
      return std::current_exception();
    }
    return nullptr;
  }

  int sourceRank() const override {
    if (works_.size() != 1) return -1;
    const int source = with_standard_exceptions([&] {
      finish();
      return works_[0].source_rank();
    });
    return source < 0 ? source : get_group_rank(group_, source);
  }

  Tensors result() override {
    wait(kNoTimeout);
    return results_;
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    if (works_.size() == 1) return works_[0].get_future();
    wait(kNoTimeout);
    std::vector<c10::Device> devices;
    if (!results_.empty() && results_[0].is_cuda()) devices.push_back(results_[0].device());
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), devices);
    future->markCompleted(results_);
    return future;
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFutureResult() override {
    // The future of a call on a GPU completes at its launch, and so says nothing of its end.
    if (!std::ranges::all_of(results_, &at::Tensor::is_cpu)) return c10d::Work::getFutureResult();
    const auto to_result = [](c10::ivalue::Future& ended) {
      return c10::IValue(static_cast<int64_t>(result_of(ended.exception_ptr())));
    };
    return getFuture()->then(to_result, c10::IntType::get());
  }

 private:
  static c10d::WorkResult result_of(const std::exception_ptr& error) {
    try {
      if (error) std::rethrow_exception(error);
      return c10d::WorkResult::SUCCESS;
    } catch (const Timeout&) {
      return c10d::WorkResult::TIMEOUT;
    } catch (const std::exception&) {
      return c10d::WorkResult::COMM_ERROR;
    }
  }

  bool has_ended() const { return std::ranges::all_of(works_, &dist_c10d::Work::is_completed); }

  void finish() const {
    if (works_.size() == 1) return works_[0].wait(wait_timeout_);
    if (!works_.empty()) wait_all(works_, wait_timeout_);
  }

  void finish_within(Duration timeout) const {
    const Deadline deadline(resolve_timeout(timeout, {}));
    for (const dist_c10d::Work& work : works_) {
      if (work.wait_for(deadline.remaining())) continue;
      throw Timeout("a call on ", quote(group_.name()), " has not ended after ", describe(timeout),
                    "; it carries on, and can be waited for again");
    }
  }

  std::vector<dist_c10d::Work> works_;
  ProcessGroup group_;
  Tensors results_;
  Duration wait_timeout_;
  ProfilerEvent event_;
};

}  // namespace dist_c10d
