#pragma once

#include <atomic>

#include "backend/nccl_plugin.h"
#include "base/mutex.h"
#include "dist_c10d/interop.h"

namespace dist_c10d {

/// One of c10d's groups, and its end.
class Communicator {
 public:
  explicit Communicator(TorchGroup target, NcclControls controls = {});

  /// `launches` says that `fn` only launches work on a stream, so that `abort` can wait for it.
  template <class Fn>
  auto use(bool launches, Fn fn) {
    if (!launches) return fn(live_group());
    const MutexLock lock(launching_);
    return fn(live_group());
  }

  /// Throws `Fault` if the backend knows of an error.
  void check();
  /// These may block: NCCL's do until the graphs that hold its calls have been destroyed.
  void abort();
  void shutdown();

  std::atomic<bool> is_in_graphs = false;

 private:
  c10d::ProcessGroup& live_group() const;
  void mark_ended();

  const TorchGroup target_;
  const c10::intrusive_ptr<c10d::ProcessGroup> group_;
  const NcclControls controls_;
  TimedMutex launching_;
  /// Held while asking for an error, so that the communicator is not freed meanwhile.
  Mutex asking_;
  std::atomic<bool> has_ended_ = false;
};

}  // namespace dist_c10d
