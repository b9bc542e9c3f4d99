#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "dist_c10d/process_group.h"

namespace dist_c10d {

/// Our works as one of c10d's. A blocking call has none, and a batch has several.
class TorchWork final : public c10d::Work {
 public:
  TorchWork(std::vector<dist_c10d::Work> works, ProcessGroup group, Tensors results)
      : works_(std::move(works)), group_(std::move(group)), results_(std::move(results)) {}

  bool isCompleted() override { return has_ended(); }
  bool isSuccess() const override { return !exception(); }
  void synchronize() override { wait(kNoTimeout); }
  void abort() override { group_.abort(); }
  bool wait(Duration timeout) override;
  std::exception_ptr exception() const override;
  int sourceRank() const override;
  Tensors result() override;
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;

 private:
  bool has_ended() const;

  std::vector<dist_c10d::Work> works_;
  ProcessGroup group_;
  Tensors results_;
};

}  // namespace dist_c10d
