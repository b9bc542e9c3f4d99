#pragma once

#include <memory>

#include "membership/bootstrap.h"
#include "transport/network/network_transport.h"

namespace dist_c10d {

/// Every member calls this. It returns once each connection has proved to lead to its member.
std::unique_ptr<NetworkTransport> connect_gloo(Bootstrap& bootstrap,
                                               const std::shared_ptr<Doorbell>& doorbell,
                                               const Deadline& deadline);

}  // namespace dist_c10d
