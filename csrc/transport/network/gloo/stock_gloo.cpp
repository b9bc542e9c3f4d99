// The one file that includes ProcessGroupGloo.hpp; see declarations.h.
#include "transport/network/gloo/stock_gloo.h"

#include <sched.h>

#define USE_C10D_GLOO
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

namespace dist_c10d {
namespace {

/// While this lives, the threads that this one starts will preempt no other when they wake.
/// A policy that the user chose is left alone.
class StartPoliteThreads {
 public:
  StartPoliteThreads() : changed_(sched_getscheduler(0) == SCHED_OTHER && adopt(SCHED_BATCH)) {}
  StartPoliteThreads(const StartPoliteThreads&) = delete;
  StartPoliteThreads& operator=(const StartPoliteThreads&) = delete;
  ~StartPoliteThreads() {
    if (changed_) adopt(SCHED_OTHER);
  }

 private:
  static bool adopt(int policy) {
    const sched_param no_priority{};
    return sched_setscheduler(0, policy, &no_priority) == 0;
  }

  const bool changed_;
};

// A device's thread spins while a caller holds a connection's lock. If it preempted that caller, it
// would spin for a whole time slice: milliseconds, in a call that needs tens of microseconds.
auto make_device(const std::string& address) {
  const StartPoliteThreads polite;
  return c10d::ProcessGroupGloo::createDeviceForHostname(address);
}

}  // namespace

c10::intrusive_ptr<c10d::Backend> make_stock_gloo(const c10::intrusive_ptr<c10d::Store>& store,
                                                  int rank, int size, const std::string& address,
                                                  std::chrono::milliseconds timeout) {
  using c10d::ProcessGroupGloo;
  const auto options = ProcessGroupGloo::Options::create(timeout);
  options->devices = {make_device(address)};
  options->threads = 1;  // They run its collectives; sends and receives need none.
  return c10::make_intrusive<ProcessGroupGloo>(store, rank, size, options);
}

}  // namespace dist_c10d
