#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>

namespace cuda_double {

using Operation = std::function<void()>;

/// Runs operations in order on a thread of its own. It is never destroyed.
class Queue {
 public:
  /// A point in a queue. The default one has been reached.
  struct Mark {
    Queue* queue = nullptr;
    uint64_t position = 0;

    bool is_reached() const;
    void wait() const;
  };

  /// Returns the point just after it.
  Mark push(Operation operation);
  /// What follows runs once `mark` has been reached.
  void follow(const Mark& mark);
  Mark end();

 private:
  void serve();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Operation> operations_;
  uint64_t pushed_ = 0;
  uint64_t done_ = 0;
};

}  // namespace cuda_double
