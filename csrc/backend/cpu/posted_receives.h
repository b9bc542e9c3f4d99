#pragma once

#include <map>
#include <utility>

#include "backend/backend.h"

namespace dist_c10d {

/// The receives that have no message yet. A message gets the oldest that accepts it.
class PostedReceives {
 public:
  bool empty() const { return oldest_ == nullptr && others_.empty(); }

  void add(Message& receive) {
    if (empty()) {
      oldest_ = &receive;
    } else {
      others_.emplace(Key(receive.tag, receive.peer), Posted{++count_, &receive});
    }
  }

  /// Null if none accepts it.
  Message* take(int source, int64_t tag) {
    if (oldest_ != nullptr && oldest_->tag == tag &&
        (oldest_->peer == source || oldest_->peer == kAnyPeer)) {
      return std::exchange(oldest_, nullptr);
    }
    auto found = first({tag, source});
    const auto from_anyone = first({tag, kAnyPeer});
    if (found == others_.end() ||
        (from_anyone != others_.end() && from_anyone->second.number < found->second.number)) {
      found = from_anyone;
    }
    return found == others_.end() ? nullptr : others_.extract(found).mapped().receive;
  }

  template <class Wanted>
  Messages take_all(Wanted wanted) {
    Messages taken;
    if (oldest_ != nullptr && wanted(*oldest_)) taken.push(*std::exchange(oldest_, nullptr));
    std::erase_if(others_, [&](const auto& entry) {
      if (!wanted(*entry.second.receive)) return false;
      taken.push(*entry.second.receive);
      return true;
    });
    return taken;
  }

 private:
  /// The tag and the source.
  using Key = std::pair<int64_t, int>;
  struct Posted {
    uint64_t number;
    Message* receive;
  };

  std::multimap<Key, Posted>::iterator first(const Key& key) {
    const auto found = others_.lower_bound(key);
    return found != others_.end() && found->first == key ? found : others_.end();
  }

  /// Most receives are alone, and so cost no allocation.
  Message* oldest_ = nullptr;
  std::multimap<Key, Posted> others_;
  uint64_t count_ = 0;
};

}  // namespace dist_c10d
