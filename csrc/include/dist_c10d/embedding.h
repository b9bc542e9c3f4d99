// What an interpreter needs beyond the ordinary API. The Python package is built on it.
#pragma once

#include <exception>
#include <functional>

#include "dist_c10d/errors.h"

namespace dist_c10d {
class ProcessGroup;
}  // namespace dist_c10d

namespace dist_c10d::embedding {

/// Declares that an interpreter runs this process, and that the thread whose id is the process id
/// should call `check` while it waits. If `check` throws, the wait's group is aborted and the wait
/// throws `Interrupt`. An interpreter may own c10d's group name "0", so the default group no longer
/// takes it.
DIST_C10D_API void set_interrupt_check(void (*check)());

/// No `std::exception`, so that it passes through the TorchScript interpreter, which would keep
/// only its text.
struct DIST_C10D_API Interrupt {
  std::exception_ptr cause;
};

/// Ends every group as the process's exit would. An interpreter calls it while it can still run
/// callbacks.
DIST_C10D_API void prepare_for_exit();

/// For a tracer. In `calls`, a handle that expects a rank and a size needs no peers: if its group
/// is not live, a blocking call does nothing, or gives meaningless values in the right shape. A
/// handle that records its members does so even if the group is live.
DIST_C10D_API void dry_run(const std::function<void()>& calls);

/// Runs `attempt`, which is to make a collective on `group`. If it throws before that has a place
/// in the group's order, a refusal takes the place.
DIST_C10D_API void keep_place(const char* name, const ProcessGroup& group,
                              const std::function<void()>& attempt);

/// For a binding that could not convert a collective's arguments: leaves a refusal in the call's
/// place in the group's order, and throws `error`.
[[noreturn]] DIST_C10D_API void refuse_collective(const char* name, const ProcessGroup& group,
                                                  const Error& error);

}  // namespace dist_c10d::embedding
