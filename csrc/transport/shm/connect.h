#pragma once

#include <memory>
#include <string>

#include "membership/bootstrap.h"
#include "transport/transport.h"

namespace dist_c10d {

/// Why this process cannot use shared memory, or an empty string.
std::string probe_shm();

/// Every member calls this. Either all get a transport, or all get `Unavailable`, with the reason.
std::unique_ptr<Transport> connect_shm(Bootstrap& bootstrap, const Store& /*store*/,
                                       const Deadline& deadline);

}  // namespace dist_c10d
