#pragma once

#include <utility>

namespace dist_c10d {

/// A queue that links its items through their `next`, and so neither allocates nor owns.
template <class T>
class IntrusiveQueue {
 public:
  bool empty() const { return first_ == nullptr; }
  T& front() const { return *first_; }

  void push(T& item) {
    item.next = nullptr;
    (empty() ? first_ : last_->next) = &item;
    last_ = &item;
  }

  T& pop() { return *std::exchange(first_, first_->next); }

  /// Removes the first item that is wanted. Returns null if none is.
  template <class Wanted>
  T* take(Wanted wanted) {
    for (T *before = nullptr, *item = first_; item != nullptr;
         before = std::exchange(item, item->next)) {
      if (!wanted(*item)) continue;
      (before == nullptr ? first_ : before->next) = item->next;
      if (last_ == item) last_ = before;
      return item;
    }
    return nullptr;
  }

 private:
  T* first_ = nullptr;
  T* last_ = nullptr;
};

}  // namespace dist_c10d
