#pragma once

#include "membership/notice.h"

namespace dist_c10d {

/// The one error that a member reports, of all those that it finds or is told of.
class FirstCause {
 public:
  /// `finished` is the number up to which this member's collectives are finished. A cause is
  /// postponed until that includes its `after_collective`. Returns whether it has taken effect.
  bool offer(Cause cause, int64_t finished) {
    constexpr size_t kMaxDetailBytes = 16384;
    if (cause_) return false;
    if (finished < cause.after_collective) {
      if (!postponed_) postponed_ = std::move(cause);
      return false;
    }
    if (cause.detail.size() > kMaxDetailBytes)
      cause.detail.replace(cause.detail.rfind(' ', kMaxDetailBytes) + 1, std::string::npos, "...");
    cause_ = std::move(cause);
    return true;
  }

  const std::optional<Cause>& in_effect() const { return cause_; }
  const std::optional<Cause>& postponed() const { return postponed_; }
  const std::optional<Cause>& known() const { return cause_ ? cause_ : postponed_; }

 private:
  std::optional<Cause> cause_;
  std::optional<Cause> postponed_;
};

}  // namespace dist_c10d
