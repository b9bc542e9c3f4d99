#include <algorithm>

#include "dist_c10d/setup.h"
#include "frontend/frontend.h"
#include "membership/launcher.h"
#include "store/connection.h"

namespace dist_c10d {

WorldInfo world_info() {
  const Launcher launcher;
  const auto world = Frontend::current().resolve(kWorld);
  if (!world) {
    return {static_cast<int>(launcher.rank().value_or(-1)),
            static_cast<int>(launcher.size().value_or(-1)),
            static_cast<int>(launcher.local_rank().value_or(-1)),
            static_cast<int>(launcher.local_size().value_or(-1)),
            launcher.master_addr().value_or(""),
            static_cast<int>(launcher.master_port().value_or(-1))};
  }
  WorldInfo info{.rank = world->rank(), .size = world->size()};
  const Members& members = world->watch().members();
  if (const std::string& host = members[info.rank].host; host.empty()) {
    info.local_rank = static_cast<int>(launcher.local_rank().value_or(-1));
    info.local_size = static_cast<int>(launcher.local_size().value_or(-1));
  } else {
    info.local_rank = static_cast<int>(
        std::ranges::count(members.begin(), members.begin() + info.rank, host, &Member::host));
    info.local_size = static_cast<int>(std::ranges::count(members, host, &Member::host));
  }
  if (const auto& store = world->spec().store; store && store->connection().endpoint()) {
    info.master_addr = store->connection().endpoint()->host;
    info.master_port = store->connection().endpoint()->port;
  }
  return info;
}

}  // namespace dist_c10d
