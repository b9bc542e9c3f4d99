#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "base/mutex.h"
#include "dist_c10d/observe.h"

namespace dist_c10d {

/// A group's completion hooks. No hook runs, or is destroyed, under the lock.
class Hooks : public std::enable_shared_from_this<Hooks> {
 public:
  /// Returns a function that removes it.
  std::function<void()> add(CompletionHook hook);
  bool any() const { return any_.load(std::memory_order_relaxed); }
  void notify(const CompletedCall& call) const;
  /// An interpreter runs signal handlers inside its hooks, and those may use the group. So on that
  /// thread this only notes the call, for `run_postponed`, which follows once no call is half
  /// ended.
  void notify_or_postpone(CompletedCall call) const;
  static void run_postponed();

 private:
  using Entry = std::shared_ptr<const CompletionHook>;

  Synchronized<std::vector<Entry>> entries_;
  std::atomic<bool> any_ = false;
};

}  // namespace dist_c10d
