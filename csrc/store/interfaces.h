// Which of this host's network interfaces the job uses.
#pragma once

#include "base/socket.h"

namespace dist_c10d {

/// Whether GLOO_SOCKET_IFNAME names an interface other than loopback.
bool names_outward_interface();

/// The numeric address at which other hosts can reach this one: that of the interface in
/// GLOO_SOCKET_IFNAME, else of the route to `store`, else of the host's name, else of its only
/// interface. Throws `StoreError` if GLOO_SOCKET_IFNAME is wrong.
std::optional<std::string> outward_address(const std::vector<Address>& store);

}  // namespace dist_c10d
