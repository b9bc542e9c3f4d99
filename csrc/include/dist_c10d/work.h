#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "dist_c10d/types.h"

namespace c10::ivalue {
struct Future;
}

namespace dist_c10d {

using Tensors = std::vector<at::Tensor>;

class PendingCall;

/// An asynchronous call. It completes whether or not this handle is kept.
class DIST_C10D_API Work {
 public:
  /// Finished work with no result, which is what blocking calls return.
  Work() = default;
  explicit Work(std::shared_ptr<PendingCall> call) : call_(std::move(call)) {}

  /// Blocks until the call has ended, and throws its error. If `timeout` passes first, the group
  /// fails. The call's own timeout applies regardless. Over NCCL, without a `timeout`, this only
  /// orders the current stream after the call.
  void wait(Duration timeout = kDefaultTimeout) const;
  /// Like `wait`, but if `limit` passes first, it returns false and the call carries on. 0 only
  /// looks, and `kForever` has no limit.
  bool wait_for(Duration limit) const;
  /// True once the call has succeeded or failed. On a GPU stream, a failed call throws instead.
  bool is_completed() const;
  /// Waits, and returns the call's outputs.
  Tensors result() const;
  /// Waits, and returns the global rank that a received message came from, or -1.
  int source_rank() const;
  /// Completes with `result()`, or with the call's error.
  c10::intrusive_ptr<c10::ivalue::Future> get_future() const;

 private:
  std::shared_ptr<PendingCall> call_;
};

/// Waits for all of `works`, then throws the first error among them.
DIST_C10D_API void wait_all(const std::vector<Work>& works, Duration timeout = kDefaultTimeout);

}  // namespace dist_c10d
