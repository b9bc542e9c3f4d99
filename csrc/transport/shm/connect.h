#pragma once

#include <memory>
#include <string>

#include "membership/bootstrap.h"
#include "transport/host.h"
#include "transport/transport.h"

namespace dist_c10d {

/// Why this process cannot use shared memory, or an empty string.
std::string probe_shm();

/// Makes `count` transports among the members of each host, which have their local ranks there and
/// one doorbell for all. Every member calls this. If any cannot, all get `Unavailable`.
std::vector<std::shared_ptr<Transport>> connect_shm(Bootstrap& bootstrap, const Host& host,
                                                    int count, const Deadline& deadline);

}  // namespace dist_c10d
