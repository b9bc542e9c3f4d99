#include "base/background.h"

#include <c10/util/ScopeExit.h>
#include <pthread.h>

#include <csignal>
#include <deque>
#include <system_error>
#include <thread>

#include "base/process.h"

namespace dist_c10d {
namespace {

class Pool {
 public:
  void run(std::function<void()> task) {
    MutexLock lock(mutex_);
    const auto has_idle_thread = [&]() REQUIRES(mutex_) { return unfinished_ < threads_; };
    const std::error_code error = has_idle_thread() ? std::error_code() : start_thread();
    if (error && !has_finished_.wait_for(mutex_, timing::kTimeToComeFree, has_idle_thread)) {
      throw std::system_error(error, "cannot start a thread");
    }
    tasks_.push_back(std::move(task));
    ++unfinished_;
    lock.unlock();
    has_task_.notify_one();
  }

  void wait(Duration limit) {
    MutexLock lock(mutex_);
    has_finished_.wait_for(mutex_, limit, [&]() REQUIRES(mutex_) { return unfinished_ == 0; });
  }

 private:
  std::error_code start_thread() REQUIRES(mutex_) {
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
    MutexLock lock(mutex_);
    const auto has_task = [&]() REQUIRES(mutex_) { return !tasks_.empty(); };
    while (has_task_.wait_for(mutex_, timing::kIdleThreadLifetime, has_task)) {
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

  Mutex mutex_;
  CondVar has_task_;
  CondVar has_finished_;
  std::deque<std::function<void()>> tasks_ GUARDED_BY(mutex_);
  int threads_ GUARDED_BY(mutex_) = 0;
  int unfinished_ GUARDED_BY(mutex_) = 0;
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

void finish_in_background(Duration limit, std::function<void()> task) {
  const auto running = std::make_shared<WaitGroup>(1);
  run_in_background_or_here([task = std::move(task), running] {
    task();
    running->done();
  });
  running->wait_for(limit);
}

void run_on_new_threads(int count, const std::function<void(int)>& body) {
  std::vector<std::jthread> threads(count);
  for (int index = 0; index < count; ++index) threads[index] = std::jthread(std::cref(body), index);
}

void wait_for_background_tasks(Duration limit) { process_singleton<Pool>().wait(limit); }

}  // namespace dist_c10d
