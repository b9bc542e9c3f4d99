// Locks that clang's -Wthread-safety can check. Other compilers see the standard ones.
// docs/threads.md says who may hold which.
//
// The analysis takes a lambda for a function of its own, so one that runs under a lock says so:
//
//     changed_.wait_for(mutex_, limit, [&]() REQUIRES(mutex_) { return is_done_; });
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>

#include "base/timing.h"

#if defined(__clang__)
#define THREAD_ANNOTATION(annotation) __attribute__((annotation))
#else
#define THREAD_ANNOTATION(annotation)
#endif

/// On a field: it may be used only while the mutex is held.
#define GUARDED_BY(mutex) THREAD_ANNOTATION(guarded_by(mutex))
/// On a pointer: the same for what it points to.
#define PT_GUARDED_BY(mutex) THREAD_ANNOTATION(pt_guarded_by(mutex))
/// On a function: its caller holds these, or must not.
#define REQUIRES(...) THREAD_ANNOTATION(requires_capability(__VA_ARGS__))
#define EXCLUDES(...) THREAD_ANNOTATION(locks_excluded(__VA_ARGS__))
/// On a function: it returns with these held, or let go.
#define ACQUIRE(...) THREAD_ANNOTATION(acquire_capability(__VA_ARGS__))
#define RELEASE(...) THREAD_ANNOTATION(release_capability(__VA_ARGS__))
#define NO_THREAD_SAFETY_ANALYSIS THREAD_ANNOTATION(no_thread_safety_analysis)

namespace dist_c10d {

template <class Standard>
class THREAD_ANNOTATION(capability("mutex")) BasicMutex {
 public:
  void lock() ACQUIRE() { mutex_.lock(); }
  void unlock() RELEASE() { mutex_.unlock(); }
  bool try_lock() THREAD_ANNOTATION(try_acquire_capability(true)) { return mutex_.try_lock(); }
  bool try_lock_for(std::chrono::milliseconds limit)
      THREAD_ANNOTATION(try_acquire_capability(true)) {
    return mutex_.try_lock_for(limit);
  }
  /// For a callback of another library's that is known to run under the lock. Nothing checks that.
  void assume_held() const THREAD_ANNOTATION(assert_capability(this)) {}

 private:
  friend class CondVar;
  Standard mutex_;
};

/// While it is free, it takes a few instructions, where glibc's takes fifty. Only one of them is an
/// atomic exchange, since those are two fifths of a small call's own time.
class Futex {
 public:
  bool try_lock() {
    State free = Free;
    return state_.compare_exchange_strong(free, Held, std::memory_order_acquire);
  }
  void lock() {
    if (try_lock()) [[likely]]
      return;
    constexpr timespec kLongest{.tv_nsec = std::chrono::nanoseconds(timing::kMissedUnlock).count()};
    while (state_.exchange(Awaited, std::memory_order_acquire) != Free)
      syscall(SYS_futex, &state_, FUTEX_WAIT_PRIVATE, Awaited, &kLongest);
  }
  /// It misses a thread that falls asleep between the load and the store, which wakes by itself.
  void unlock() {
    const bool is_awaited = state_.load(std::memory_order_relaxed) == Awaited;
    state_.store(Free, std::memory_order_release);
    if (is_awaited) [[unlikely]]
      syscall(SYS_futex, &state_, FUTEX_WAKE_PRIVATE, 1);
  }

 private:
  enum State : uint32_t { Free, Held, Awaited };  // NOLINT(performance-enum-size): the kernel's.
  std::atomic<State> state_ = Free;
};

using Mutex = BasicMutex<std::mutex>;
/// For the path of every call. A `CondVar` cannot wait with it.
using QuickMutex = BasicMutex<Futex>;
using TimedMutex = BasicMutex<std::timed_mutex>;

/// Holds a mutex to the end of its scope, but for the time between `unlock` and `lock`.
template <class Standard>
class THREAD_ANNOTATION(scoped_lockable) MutexLock {
 public:
  explicit MutexLock(BasicMutex<Standard>& mutex) ACQUIRE(mutex) : mutex_(mutex) { mutex.lock(); }
  /// After a `try_lock` that succeeded.
  MutexLock(BasicMutex<Standard>& mutex, std::adopt_lock_t) REQUIRES(mutex) : mutex_(mutex) {}
  MutexLock(const MutexLock&) = delete;
  MutexLock& operator=(const MutexLock&) = delete;
  ~MutexLock() RELEASE() {
    if (is_held_) mutex_.unlock();
  }

  void unlock() RELEASE() {
    is_held_ = false;
    mutex_.unlock();
  }
  void lock() ACQUIRE() {
    mutex_.lock();
    is_held_ = true;
  }

 private:
  BasicMutex<Standard>& mutex_;
  bool is_held_ = true;
};

/// Its waits let go of the mutex while they sleep, and return whether `is_ready` came to hold.
class CondVar {
 public:
  using Clock = std::chrono::steady_clock;

  bool wait_until(Mutex& mutex, Clock::time_point limit, auto is_ready) REQUIRES(mutex) {
    Borrowed held{{mutex.mutex_, std::adopt_lock}};
    return condition_.wait_until(held.lock, limit, is_ready);
  }
  bool wait_for(Mutex& mutex, Clock::duration limit, auto is_ready) REQUIRES(mutex) {
    return wait_until(mutex, Clock::now() + limit, is_ready);
  }
  void wait(Mutex& mutex, auto is_ready) REQUIRES(mutex) {
    Borrowed held{{mutex.mutex_, std::adopt_lock}};
    condition_.wait(held.lock, is_ready);
  }

  void notify_one() { condition_.notify_one(); }
  void notify_all() { condition_.notify_all(); }

 private:
  struct Borrowed {
    ~Borrowed() { lock.release(); }
    std::unique_lock<std::mutex> lock;
  };

  std::condition_variable condition_;
};

/// Reaches a value, and holds that value's mutex for as long as it lives.
template <class T>
struct Locked {
  T* operator->() const { return &value; }

  std::unique_lock<Mutex> lock;
  T& value;
};

/// A value that cannot be reached without its lock, with any compiler.
template <class T>
class Synchronized {
 public:
  Locked<T> lock() const { return {std::unique_lock(mutex_), value_}; }

 private:
  mutable Mutex mutex_;
  mutable T value_{};
};

}  // namespace dist_c10d
