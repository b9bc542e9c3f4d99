// Timeouts, and waits that Ctrl-C can end.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "base/timing.h"
#include "dist_c10d/embedding.h"
#include "dist_c10d/types.h"

namespace dist_c10d {

using Clock = std::chrono::steady_clock;

/// The time by which deadlines run. It leaves out long gaps between one reading and the next: every
/// wait reads it each `kWaitSlice`, so in a gap the process was suspended, or nothing was waiting.
Clock::time_point waking_time();

/// Turns a user's timeout, which may be `kDefaultTimeout` or `kForever`, into a positive one.
Duration resolve_timeout(Duration timeout, Duration fallback);
/// "250 ms" or "600 s".
std::string describe(Duration duration);

bool is_embedded();
/// Whether this is the thread on which an interpreter takes its signals.
bool is_interruptible_thread();
/// On that thread, throws `embedding::Interrupt` if the interpreter asks to. It may take its lock,
/// so the caller must hold none.
void poll_interrupt();

/// For callers such as c10d and autograd, which expect them: unwraps an interpreter's interrupt.
template <class Fn>
auto with_standard_exceptions(Fn fn) {
  try {
    return fn();
  } catch (const embedding::Interrupt& interrupt) {
    std::rethrow_exception(interrupt.cause);
  }
}

/// How long a wait may go on, and what else ends it.
class Deadline {
 public:
  /// `check` throws if there is no point in waiting further.
  explicit Deadline(Duration timeout, std::function<void()> check = {})
      : timeout_(timeout), time_(waking_time() + timeout), check_(std::move(check)) {}

  /// False once the timeout has passed. Throws on an interrupt, or what `check` throws.
  bool lasts() const;
  /// Tries `ready` at growing intervals. False if the deadline passed first.
  bool poll_until(const std::function<bool()>& ready) const;

  Duration timeout() const { return timeout_; }
  Clock::time_point time() const { return Clock::now() + remaining(); }
  /// At least a millisecond.
  Duration remaining() const;

 private:
  Duration timeout_;
  Clock::time_point time_;
  std::function<void()> check_;
};

/// Waits for something that is bound to happen soon, whatever the interpreter wants.
void wait_uninterruptibly(const std::function<bool()>& ready, Duration limit);

}  // namespace dist_c10d
