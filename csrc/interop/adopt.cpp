// Groups that are built on what c10d already has: one of its groups, or one of its stores.
#include "base/limits.h"
#include "dist_c10d/interop.h"
#include "dist_c10d/torch_backend.h"
#include "frontend/init.h"
#include "interop/completed_store.h"
#include "store/c10d_store.h"

namespace dist_c10d {

ProcessGroup adopt(const TorchGroup& group, const std::string& name, std::vector<int> ranks) {
  GroupSpec spec{.name = name, .backend = "auto", .timeout = kStandardTimeout};
  return Frontend::current().create(
      std::move(spec), [&](GroupSpec&, const Deadline&) { return connect_adopted(group, ranks); });
}

Store adopt_store(c10::intrusive_ptr<c10d::Store> store) {
  return adopt_store(std::move(store), {});
}

Store adopt_store(c10::intrusive_ptr<c10d::Store> store, std::shared_ptr<void> owner) {
  if (!store) throw InvalidArgument("there is no store");
  const auto endpoint = endpoint_of(store);
  auto completed = c10::make_intrusive<CompletedStore>(std::move(store), std::move(owner));
  return Store(connection_to(std::move(completed), "the c10d store", endpoint));
}

c10::intrusive_ptr<c10d::Backend> new_torch_backend(const c10::intrusive_ptr<c10d::Store>& store,
                                                    int rank, const std::vector<int>& ranks,
                                                    const std::string& name, Duration timeout) {
  const ProcessGroup group =
      create_on_store(adopt_store(store), rank, std::ssize(ranks), ranks,
                      {.name = name, .timeout = timeout}, Role::TorchBackend);
  return c10::make_intrusive<TorchBackend>(group, /*owns_group=*/true);
}

}  // namespace dist_c10d
