#include "base/background.h"

#include <c10/util/ScopeExit.h>
#include <pthread.h>

#include <condition_variable>
#include <csignal>
#include <deque>
#include <mutex>
#include <system_error>
#include <thread>

#include "base/process.h"

namespace dist_c10d {
namespace {

constexpr Duration kIdleLifetime{500};
// A task's result is often seen just before its thread is idle.
constexpr Duration kTimeToComeFree{50};

class Pool {
 public:
  void run(std::function<void()> task) {
    std::unique_lock lock(mutex_);
    const auto has_idle_thread = [&] { return unfinished_ < threads_; };
    const std::error_code error = has_idle_thread() ? std::error_code() : start_thread();
    if (error && !has_finished_.wait_for(lock, kTimeToComeFree, has_idle_thread)) {
      throw std::system_error(error, "cannot start a thread");
    }
    tasks_.push_back(std::move(task));
    ++unfinished_;
    lock.unlock();
    has_task_.notify_one();
  }

  void wait(Duration limit) {
    std::unique_lock lock(mutex_);
    has_finished_.wait_for(lock, limit, [&] { return unfinished_ == 0; });
  }

 private:
  std::error_code start_thread() {
    // The new thread inherits the mask, as do the threads that Gloo and libuv start from it.
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT}) sigdelset(&all, fault);
    pthread_sigmask(SIG_BLOCK, &all, &before);
    const auto unblock =
        c10::make_scope_exit([&] { pthread_sigmask(SIG_SETMASK, &before, nullptr); });
    try {
      std::thread([this] { serve(); }).detach();
    } catch (const std::system_error& error) {
      return error.code();
    }
    ++threads_;
    return {};
  }

  void serve() {
    pthread_setname_np(pthread_self(), "dist_c10d");
    std::unique_lock lock(mutex_);
    while (has_task_.wait_for(lock, kIdleLifetime, [&] { return !tasks_.empty(); })) {
      auto task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      task();
      task = nullptr;  // Dropping a tensor may take Python's lock, so ours must not be held.
      lock.lock();
      --unfinished_;
      has_finished_.notify_all();
    }
    --threads_;
  }

  std::mutex mutex_;
  std::condition_variable has_task_;
  std::condition_variable has_finished_;
  std::deque<std::function<void()>> tasks_;
  int threads_ = 0;
  int unfinished_ = 0;
};

}  // namespace

void run_in_background(std::function<void()> task) {
  process_singleton<Pool>().run(std::move(task));
}

void run_in_background_or_here(const std::function<void()>& task) {
  try {
    run_in_background(task);
  } catch (const std::system_error&) {
    task();
  }
}

void wait_for_background_tasks(Duration limit) { process_singleton<Pool>().wait(limit); }

}  // namespace dist_c10d
