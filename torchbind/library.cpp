// Registers everything when the library is loaded.
#include "torchbind/classes.h"

namespace dist_c10d::torchbind {
namespace {

bool register_everything() {
  const auto work = ClassBinder::declare<Bound<Work>>("Work");
  const auto group = ClassBinder::declare<Bound<ProcessGroup>>("ProcessGroup");
  const auto nccl = ClassBinder::declare<BoundNccl>("ProcessGroupNCCL");
  const auto nccl_options = ClassBinder::declare<Bound<NcclOptions>>("ProcessGroupNCCLOptions");
  const auto frontend = ClassBinder::declare<BoundFrontend>("frontend");
  const StoreClasses stores = {ClassBinder::declare<Bound<Store>>("Store"),
                               ClassBinder::declare<BoundStore<FileStore>>("FileStore"),
                               ClassBinder::declare<BoundStore<HashStore>>("HashStore"),
                               ClassBinder::declare<BoundStore<PrefixStore>>("PrefixStore"),
                               ClassBinder::declare<BoundStore<TCPStore>>("TCPStore")};
  bind_work(work);
  bind_stores(stores);
  bind_process_group(group);
  bind_process_group_nccl(nccl, nccl_options);
  bind_frontend(frontend);
  bind_calls(frontend);
  bind_functional();
  return true;
}

[[maybe_unused]] const bool kRegistered = register_everything();

}  // namespace
}  // namespace dist_c10d::torchbind
