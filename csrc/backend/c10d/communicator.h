#pragma once

#include <atomic>
#include <mutex>

#include "dist_c10d/interop.h"

namespace dist_c10d {

/// A c10d process group that hands CPU and CUDA tensors alike to `backend`.
c10::intrusive_ptr<c10d::ProcessGroup> wrap_backend(
    const c10::intrusive_ptr<c10d::Backend>& backend);

/// One of c10d's groups, and its end.
class Communicator {
 public:
  explicit Communicator(TorchGroup target);

  /// `launches` says that `fn` only launches work on a stream, so that `abort` can wait for it.
  template <class Fn>
  auto use(bool launches, Fn fn) {
    std::unique_lock lock(launching_, std::defer_lock);
    if (launches) lock.lock();
    if (has_ended_) throw Aborted("the backend was shut down");
    return fn(*group_);
  }

  bool reports_error();
  /// These may block: NCCL's do until the graphs that hold its calls have been destroyed.
  void abort();
  void shutdown();

  std::atomic<bool> is_in_graphs = false;

 private:
  const TorchGroup target_;
  const c10::intrusive_ptr<c10d::ProcessGroup> group_;
  std::timed_mutex launching_;
  std::atomic<bool> has_ended_ = false;
};

}  // namespace dist_c10d
