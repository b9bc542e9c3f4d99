// The table of transports.
#pragma once

#include <span>

#include "membership/bootstrap.h"
#include "transport/transport.h"

namespace dist_c10d {

struct TransportEntry {
  std::string_view name;
  /// Why this process cannot use it, or an empty string.
  std::string (*probe)();
  /// Every member calls this, with a store that nothing else uses. If it cannot join these members,
  /// all of them get `Unavailable`.
  std::unique_ptr<Transport> (*connect)(Bootstrap& bootstrap, const Store& store,
                                        const Deadline& deadline);
};

/// Best first.
std::span<const TransportEntry> transports();

}  // namespace dist_c10d
