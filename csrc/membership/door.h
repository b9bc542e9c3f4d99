// How processes of one user on one host admit each other with no key in common. The kernel says who
// is at each end of a Unix socket, and group rank 0 hands its own user the secret of one meeting.
#pragma once

#include "base/descriptor.h"
#include "base/key.h"

namespace dist_c10d {

/// Group rank 0's end.
class Door {
 public:
  Door() = default;
  /// Throws `StoreError`.
  Door(uint64_t meeting, Key secret);

  /// Answers those who are waiting. It reads nothing, so nobody can hold it up.
  void serve() const;

 private:
  Descriptor listener_;
  Key secret_;
};

/// The other end. It never blocks.
class DoorVisit {
 public:
  explicit DoorVisit(uint64_t meeting) : meeting_(meeting) {}

  /// Nothing until the door has answered.
  const std::optional<Key>& secret();
  /// As of the last `secret`: whether there is no such door of this user's.
  bool is_in_vain() const { return is_in_vain_; }
  uint64_t meeting() const { return meeting_; }

 private:
  uint64_t meeting_;
  Descriptor socket_;
  std::optional<Key> secret_;
  bool is_in_vain_ = false;
};

}  // namespace dist_c10d
