#pragma once

#include <memory>

#include "membership/bootstrap.h"
#include "transport/network/network_transport.h"

namespace dist_c10d {

/// Why this process cannot load UCX, or an empty string.
std::string probe_ucx();

/// Its version, and each setting as it would be on the interface with this numeric address.
std::string describe_ucx(const std::string& host);

/// Every member calls this. Unless a trial exchange succeeds on all, all get `Unavailable`.
std::unique_ptr<NetworkTransport> connect_ucx(Bootstrap& bootstrap,
                                              const std::shared_ptr<Doorbell>& doorbell,
                                              const Deadline& deadline);

}  // namespace dist_c10d
