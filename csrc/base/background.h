// The library's threads: one pool that grows on demand, so a task may block for as long as it
// likes, and shrinks to nothing when idle. Signals are left to the program's own threads.
#pragma once

#include <functional>
#include <future>
#include <memory>

#include "base/waiting.h"

namespace dist_c10d {

/// Throws `std::system_error` if no thread can be had. `task` must not throw.
void run_in_background(std::function<void()> task);
/// For a task that ends by itself, and must not be left undone.
void run_in_background_or_here(const std::function<void()>& task);

/// Gives the running tasks up to `limit` to end.
void wait_for_background_tasks(Duration limit);

/// Runs a call into code that may ignore its timeout, and gives up on it, returning nothing, when
/// `deadline` passes. The call then goes on by itself, so it must own all that it uses.
template <class Fn>
auto call_abandonably(const Deadline& deadline, Fn fn) -> std::optional<decltype(fn())> {
  auto task = std::make_shared<std::packaged_task<decltype(fn())()>>(std::move(fn));
  auto result = task->get_future();
  run_in_background([task = std::move(task)] { (*task)(); });
  while (result.wait_for(kWaitSlice) != std::future_status::ready) {
    if (!deadline.lasts()) return std::nullopt;
  }
  return result.get();
}

}  // namespace dist_c10d
