// Our groups as c10d's, c10d's as ours, and backends from others.
#pragma once

#include <functional>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <type_traits>

#include "dist_c10d/process_group.h"
#include "dist_c10d/store.h"

namespace dist_c10d {

/// Either form in which c10d offers collectives.
struct TorchGroup {
  /// From a pointer to a `c10d::Backend`, to a `c10d::ProcessGroup`, or to a subclass of either.
  template <class T>
  TorchGroup(c10::intrusive_ptr<T> target) {
    if (!target) throw InvalidArgument("there is no c10d group");
    rank = target->getRank();
    size = target->getSize();
    name = [target] { return std::string(target->getBackendName()); };
    shutdown = [target] { target->shutdown(); };
    if constexpr (std::is_base_of_v<c10d::Backend, T>) {
      backend = std::move(target);
    } else {
      group = std::move(target);
    }
  }

  c10::intrusive_ptr<c10d::Backend> backend;
  c10::intrusive_ptr<c10d::ProcessGroup> group;

  // The target's own, unless a language binding replaces them with a subclass's. The functions are
  // kept for as long as the target is used.
  int rank = 0;
  int size = 0;
  std::function<std::string()> name;
  std::function<void()> shutdown;
};

/// Makes one member of a group. `store` is the group's own.
using BackendFactory = std::function<TorchGroup(const c10::intrusive_ptr<c10d::Store>& store,
                                                int rank, int size, Duration timeout)>;

/// Lets groups be created with this backend name. The built-in names are taken.
DIST_C10D_API void register_backend(const std::string& name, BackendFactory factory);

/// Gives a c10d group a name here. `ranks` are its members' global ranks, by default its own.
/// Destroying the name leaves the c10d group running.
DIST_C10D_API ProcessGroup adopt(const TorchGroup& group, const std::string& name,
                                 std::vector<int> ranks = {});

/// A c10d view of the group, which finds it by name for each call, as a handle does.
DIST_C10D_API c10::intrusive_ptr<c10d::ProcessGroup> to_torch(const ProcessGroup& group = {});

/// One of our groups as the backend of a torch.distributed group: `ranks` are the members' global
/// ranks. Shutting the backend down destroys the group.
DIST_C10D_API c10::intrusive_ptr<c10d::Backend> new_torch_backend(
    const c10::intrusive_ptr<c10d::Store>& store, int rank, const std::vector<int>& ranks,
    const std::string& name, Duration timeout);

/// A c10d store, for use wherever the library takes one of its own. It needs only `set`, `get`,
/// `add` and `check`.
/// It also keeps `owner`, such as the Python object without which the store would lose its methods.
DIST_C10D_API Store adopt_store(c10::intrusive_ptr<c10d::Store> store,
                                std::shared_ptr<void> owner = {});

}  // namespace dist_c10d
