#pragma once

#include <memory>

#include "membership/bootstrap.h"
#include "transport/network.h"

namespace dist_c10d {

/// Every member calls this, with a store that no other group uses.
std::unique_ptr<Network> connect_gloo(Bootstrap& bootstrap, const Store& store,
                                      std::shared_ptr<Doorbell> doorbell, const Deadline& deadline);

}  // namespace dist_c10d
