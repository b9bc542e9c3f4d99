#pragma once

#include <c10/core/Event.h>

#include <deque>

#include "backend/backend.h"
#include "base/mutex.h"
#include "membership/watch.h"

namespace dist_c10d {

/// A call that is on a GPU stream.
struct Launch {
  /// A group rank, or `kEveryone`.
  int peer;
  c10::Stream stream;
  /// The graph that it was captured into, or 0.
  uint64_t capture;
  std::optional<c10::Event> end;
  uint64_t alarm = 0;
  /// Runs just before `has_ended` is set, with no lock held.
  std::function<void(const std::optional<Cause>&)> on_end;

  std::atomic<bool> has_ended = false;
  std::optional<Cause> error;
};

/// Finds out how a group's launches end. That the GPU has passed a call proves nothing: an aborted
/// kernel ends too, with whatever it had by then.
class LaunchTracker : public std::enable_shared_from_this<LaunchTracker> {
 public:
  LaunchTracker(std::shared_ptr<Watch> watch, std::shared_ptr<GpuBackend> backend)
      : watch_(std::move(watch)), backend_(std::move(backend)) {}

  /// It ends whether or not anybody waits: a thread polls for as long as any is pending.
  void add(std::shared_ptr<Launch> launch);
  /// Ends the launches that the GPU has passed, and all of them if the group has failed.
  void poll();
  /// Blocks until it has ended.
  void wait(const Launch& launch);
  /// Blocks until those added so far have ended.
  void wait_for_collectives();

 private:
  using Launches = std::deque<std::shared_ptr<Launch>>;

  void take_passed(Launches& passed) REQUIRES(mutex_);
  void poll_while_pending();

  const std::shared_ptr<Watch> watch_;
  const std::shared_ptr<GpuBackend> backend_;

  Mutex mutex_;
  /// By peer. Each list is in the order in which the GPU runs it, and none is empty.
  std::map<int, Launches> pending_ GUARDED_BY(mutex_);
  std::weak_ptr<Launch> last_collective_ GUARDED_BY(mutex_);
  bool is_polled_ GUARDED_BY(mutex_) = false;
};

/// The cause for a backend's fault, if nothing else explains it.
inline Cause symptom_of(const GpuBackend::Fault& fault, const Watch& watch) {
  return {fault.kind, watch.self().name() + " failed: " + fault.what()};
}

}  // namespace dist_c10d
