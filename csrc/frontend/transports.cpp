#include "frontend/transports.h"

#include "transport/gloo/connect.h"
#include "transport/shm/connect.h"

namespace dist_c10d {

std::span<const TransportEntry> transports() {
  static constexpr TransportEntry kTable[] = {
      {"shm", probe_shm, connect_shm},
      {"gloo", [] { return std::string(); }, connect_gloo},
  };
  return kTable;
}

}  // namespace dist_c10d
