#pragma once

#include <memory>

#include "membership/bootstrap.h"
#include "transport/network.h"

namespace dist_c10d {

/// Why this process cannot load UCX, or an empty string.
std::string probe_ucx();

/// Every member calls this. Unless a trial exchange succeeds on all, all get `Unavailable`.
std::unique_ptr<Network> connect_ucx(Bootstrap& bootstrap, const Store& /*store*/,
                                     std::shared_ptr<Doorbell> doorbell, const Deadline& deadline);

}  // namespace dist_c10d
