#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

namespace dist_c10d {

/// libtorch's Gloo group, listening on `address`. Blocks until all members are connected.
c10::intrusive_ptr<c10d::Backend> make_stock_gloo(const c10::intrusive_ptr<c10d::Store>& store,
                                                  int rank, int size, const std::string& address,
                                                  std::chrono::milliseconds timeout);

}  // namespace dist_c10d
