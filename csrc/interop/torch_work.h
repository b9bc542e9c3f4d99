#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "dist_c10d/process_group.h"
#include "interop/profiler_event.h"

namespace dist_c10d {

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
  bool wait(Duration timeout) override;
  std::exception_ptr exception() const override;
  int sourceRank() const override;
  Tensors result() override;
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;
  c10::intrusive_ptr<c10::ivalue::Future> getFutureResult() override;

 private:
  bool has_ended() const;
  void finish() const;
  void finish_within(Duration timeout) const;

  std::vector<dist_c10d::Work> works_;
  ProcessGroup group_;
  Tensors results_;
  Duration wait_timeout_;
  ProfilerEvent event_;
};

}  // namespace dist_c10d
