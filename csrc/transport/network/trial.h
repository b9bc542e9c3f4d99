#pragma once

#include "membership/bootstrap.h"
#include "transport/network/network_transport.h"

namespace dist_c10d {

/// Shows that connections work, and lead to the members that they should. For each pair, it awaits
/// a proof from the first, and sends one to the second. Returns what went wrong, if anything did.
std::string run_trial(NetworkTransport& network, const Bootstrap& bootstrap, Lane lane,
                      const std::vector<std::pair<int, int>>& pairs, const Deadline& limit);

}  // namespace dist_c10d
