#pragma once

#include <memory>

#include "membership/bootstrap.h"
#include "transport/transport.h"

namespace dist_c10d {

/// Every member calls this, with a store that no other group uses.
std::unique_ptr<Transport> connect_gloo(Bootstrap& bootstrap, const Store& store,
                                        const Deadline& deadline);

}  // namespace dist_c10d
