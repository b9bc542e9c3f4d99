// The one file that includes ProcessGroupGloo.hpp; see declarations.h.
#include "dist_c10d/backend/gloo/stock_gloo.h"

#define USE_C10D_GLOO
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

namespace dist_c10d {

c10::intrusive_ptr<c10d::Backend> make_stock_gloo(const c10::intrusive_ptr<c10d::Store>& store,
                                                  int rank, int size, const std::string& address,
                                                  std::chrono::milliseconds timeout) {
  using c10d::ProcessGroupGloo;
  const auto options = ProcessGroupGloo::Options::create(timeout);
  options->devices = {ProcessGroupGloo::createDeviceForHostname(address)};
  options->threads = 1;  // They run its collectives; sends and receives need none.
  return c10::make_intrusive<ProcessGroupGloo>(store, rank, size, options);
}

}  // namespace dist_c10d
