#include "backend/c10d/nccl/connect.h"

#include "backend/plugins.h"
#include "base/process.h"
#include "store/c10d_store.h"

namespace dist_c10d {
namespace {

/// Nothing can end a wait inside NCCL, so none begins until every member is here, on a GPU of its
/// own.
void meet(const Team& team, const std::string& gpu, const Store& meeting,
          const Deadline& deadline) {
  const std::string own = std::to_string(team.global_ranks[team.rank]);
  const std::string first =
      gpu.empty() ? own : meeting.compare_set(concat("gpu ", host_name(), " ", gpu), "", own);
  if (first != own) meeting.set("shared", concat("ranks ", first, " and ", own));
  if (meeting.add("arrived", 1) == std::ssize(team.global_ranks)) meeting.set("complete", "");
  deadline.poll_until([&] { return meeting.check({"complete"}); });
  if (meeting.check({"shared"})) {
    throw SharedGpu(meeting.get("shared"),
                    " share a GPU, which NCCL refuses; the backends shm and gloo allow it, as NCCL "
                    "2.30 does with NCCL_MULTI_RANK_GPU_ENABLE=1");
  }
}

}  // namespace

CommunicatorFactory nccl_communicator_factory(std::string name, Store store,
                                              Duration store_timeout) {
  return [name = std::move(name), store = std::move(store), store_timeout](
             const Team& team, const Deadline& deadline) {
    const NcclPlugin& plugin = nccl_plugin();
    const PrefixStore meeting(team.name, store);
    meet(team, plugin.identify(team.stream.device()), meeting, deadline);
    NcclSettings settings{team, c10::make_intrusive<StoreView>(meeting, store_timeout)};
    settings.name = name + "/" + team.name;
    auto [backend, controls] = plugin.connect(settings);
    return std::make_shared<Communicator>(TorchGroup(backend), std::move(controls));
  };
}

}  // namespace dist_c10d
