// The one place where the library starts threads: a pool that grows on demand, so a task may block
// for as long as it likes, and shrinks to nothing when idle. docs/threads.md lists its tasks.
#pragma once

#include <functional>
#include <future>
#include <memory>

#include "base/mutex.h"
#include "base/waiting.h"

namespace dist_c10d {

/// Throws `std::system_error` if no thread can be had. `task` must not throw.
void run_in_background(std::function<void()> task);
/// For a task that ends by itself, and must not be left undone.
void run_in_background_or_here(const std::function<void()>& task);
/// The same, but it waits for the task for up to `limit`.
void finish_in_background(Duration limit, std::function<void()> task);
/// Runs `body(0)` to `body(count - 1)` at once, and joins them. It is for the program's own code:
/// unlike the pool's, these threads take signals, and start with no thread-local state.
void run_on_new_threads(int count, const std::function<void(int)>& body);

/// Gives the running tasks up to `limit` to end.
void wait_for_background_tasks(Duration limit);

/// The future has what `fn` returns or throws. Dropping it does not wait for `fn`.
template <class Fn>
auto start_in_background(Fn fn) {
  auto task = std::make_shared<std::packaged_task<decltype(fn())()>>(std::move(fn));
  auto result = task->get_future();
  run_in_background([task = std::move(task)] { (*task)(); });
  return result;
}

/// Runs a call into code that may ignore its timeout, and gives up on it, returning nothing, when
/// `deadline` passes. The call then goes on by itself, so it must own all that it uses.
template <class Fn>
auto call_abandonably(const Deadline& deadline, Fn fn) -> std::optional<decltype(fn())> {
  auto result = start_in_background(std::move(fn));
  while (result.wait_for(kWaitSlice) != std::future_status::ready) {
    if (!deadline.lasts()) return std::nullopt;
  }
  return result.get();
}

/// Counts the things that are under way, and lets a thread sleep until there are none.
class WaitGroup {
 public:
  explicit WaitGroup(int count = 0) : count_(count) {}

  void add(int amount) {
    const MutexLock lock(mutex_);
    count_ += amount;
    if (count_ <= 0) is_done_.notify_all();
  }
  void done() { add(-1); }
  bool wait_for(Duration limit) {
    const MutexLock lock(mutex_);
    return is_done_.wait_for(mutex_, limit, [&]() REQUIRES(mutex_) { return count_ <= 0; });
  }

 private:
  Mutex mutex_;
  CondVar is_done_;
  int count_ GUARDED_BY(mutex_);
};

}  // namespace dist_c10d
