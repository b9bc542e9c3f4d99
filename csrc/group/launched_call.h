#pragma once

#include "group/launch_tracker.h"
#include "group/pending_call.h"

namespace dist_c10d {

/// An asynchronous call on a GPU stream.
class LaunchedCall final : public PendingCall {
 public:
  /// Comes before the launch, on the caller's stream. `used` are the caller's tensors. With
  /// `blocks_cpu`, waiting for it means waiting for the GPU.
  LaunchedCall(Setup setup, std::shared_ptr<LaunchTracker> tracker, std::shared_ptr<Launch> launch,
               Tensors used, bool blocks_cpu);
  ~LaunchedCall() override;

  /// Comes straight after the launch.
  void launched(int source_rank);
  /// For `blocks_cpu`, once the launch has ended. Runs the future's callbacks.
  void complete_future(const std::optional<Cause>& error) { settle(*future_, error); }

  void wait(Duration timeout) override;
  bool ends_within(Duration limit) override;
  bool is_completed() override;
  Future future() override;

 private:
  std::optional<Cause> known_error() const;
  void check_not_in_graph() const;
  [[noreturn]] void report(const Cause& cause) const;
  void wait_on_cpu(Duration timeout);

  const std::shared_ptr<LaunchTracker> tracker_;
  const std::shared_ptr<Launch> launch_;
  const c10::Stream issuing_stream_;
  const bool blocks_cpu_;
  const Future future_;

  Mutex mutex_;
  /// Keeps the allocator from giving their memory to work on the issuing stream, until that has
  /// waited. Unlike recording the stream, this lets the memory be reused straight afterwards.
  Tensors held_ GUARDED_BY(mutex_);
};

}  // namespace dist_c10d
