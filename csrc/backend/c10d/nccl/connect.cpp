#include "backend/c10d/nccl/connect.h"

#include "backend/plugins.h"
#include "store/c10d_store.h"

namespace dist_c10d {

Connector nccl_connector(std::string name, Store store, Duration store_timeout) {
  return [name = std::move(name), store = std::move(store), store_timeout](
             const Team& team, const Deadline& deadline) {
    const NcclPlugin& plugin = nccl_plugin();
    // Nothing can end a wait inside NCCL, so none begins until every member is here.
    const PrefixStore meeting(team.name, store);
    if (meeting.add("arrived", 1) == std::ssize(team.global_ranks)) meeting.set("complete", "");
    deadline.poll_until([&] { return meeting.check({"complete"}); });
    const auto view = c10::make_intrusive<StoreView>(meeting, store_timeout);
    return TorchGroup(plugin.connect({.store = view,
                                      .rank = team.rank,
                                      .global_ranks = team.global_ranks,
                                      .name = name + "/" + team.name,
                                      .stream = team.stream,
                                      .high_priority_stream = team.high_priority_stream}));
  };
}

}  // namespace dist_c10d
