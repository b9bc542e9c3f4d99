#include "base/background.h"

#include <pthread.h>

#include <condition_variable>
#include <csignal>
#include <deque>
#include <mutex>
#include <thread>

#include "base/process.h"

namespace dist_c10d {
namespace {

constexpr Duration kIdleLifetime{500};

class Pool {
 public:
  void run(std::function<void()> task) {
    std::unique_lock lock(mutex_);
    tasks_.push_back(std::move(task));
    ++unfinished_;
    if (unfinished_ > threads_) {
      start_thread();
    } else {
      lock.unlock();
      has_task_.notify_one();
    }
  }

  void wait(Duration limit) {
    std::unique_lock lock(mutex_);
    all_finished_.wait_for(lock, limit, [&] { return unfinished_ == 0; });
  }

 private:
  void start_thread() {
    // The new thread inherits the mask, as do the threads that Gloo and libuv start from it.
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT}) sigdelset(&all, fault);
    pthread_sigmask(SIG_BLOCK, &all, &before);
    try {
      std::thread([this] { serve(); }).detach();
      ++threads_;
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch)
      // Out of threads: the task waits for one of those that are running.
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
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
      if (--unfinished_ == 0) all_finished_.notify_all();
    }
    --threads_;
  }

  std::mutex mutex_;
  std::condition_variable has_task_;
  std::condition_variable all_finished_;
  std::deque<std::function<void()>> tasks_;
  int threads_ = 0;
  int unfinished_ = 0;
};

}  // namespace

void run_in_background(std::function<void()> task) {
  process_singleton<Pool>().run(std::move(task));
}

void wait_for_background_tasks(Duration limit) { process_singleton<Pool>().wait(limit); }

}  // namespace dist_c10d
