#include "dist_c10d/backend/registry.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "dist_c10d/backend/adapter/adapter.h"
#include "dist_c10d/backend/cpu/engine.h"
#include "dist_c10d/backend/gloo/connect.h"
#include "dist_c10d/backend/plugins.h"
#include "dist_c10d/backend/shm/connect.h"
#include "dist_c10d/base/limits.h"
#include "dist_c10d/base/process.h"
#include "dist_c10d/base/text.h"
#include "dist_c10d/setup.h"
#include "dist_c10d/store/c10d_store.h"

namespace dist_c10d {
namespace {

/// What serves CPU tensors, and whether NCCL serves CUDA ones.
struct BuiltIn {
  std::string_view name;
  bool shm = false;
  bool gloo = false;
  bool nccl = false;
};

constexpr std::array<BuiltIn, 7> kBuiltIns = {{
    {"auto", true, true, true},
    {"shm", true, false, false},
    {"gloo", false, true, false},
    {"nccl", false, false, true},
    {"null"},
    {"cpu:shm,cuda:nccl", true, false, true},
    {"cpu:gloo,cuda:nccl", false, true, true},
}};

const BuiltIn* find_built_in(std::string_view name) {
  const auto* found = std::ranges::find(kBuiltIns, name, &BuiltIn::name);
  return found == kBuiltIns.end() ? nullptr : found;
}

class Registered {
 public:
  /// It survives a fork, and is never destroyed: a factory may belong to a host that has gone.
  static Registered& instance() {
    static auto* const registered = new Registered;
    return *registered;
  }

  void add(const std::string& name, BackendFactory factory) {
    auto entry = std::make_shared<BackendFactory>(std::move(factory));
    const std::lock_guard lock(mutex_);
    factories_[name].swap(entry);
  }

  std::map<std::string, std::shared_ptr<BackendFactory>> all() {
    const std::lock_guard lock(mutex_);
    return factories_;
  }

 private:
  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<BackendFactory>> factories_;
};

std::vector<std::string> known_names() {
  std::set<std::string> names = {"auto", "gloo", "mpi", "nccl", "null", "shm"};
  for (const auto& [name, factory] : Registered::instance().all()) names.insert(name);
  return {names.begin(), names.end()};
}

std::shared_ptr<Backend> make_nccl(const GroupSpec& spec, const Store& store, Members members) {
  const auto make = [spec, store] {
    return TorchGroup(
        nccl_plugin().create({.store = c10::make_intrusive<StoreView>(store, spec.timeout),
                              .rank = spec.rank,
                              .global_ranks = spec.global_ranks,
                              .name = spec.name,
                              .timeout = spec.timeout,
                              .high_priority_stream = spec.high_priority_stream}));
  };
  const bool check_calls = spec.check_calls || environment("DIST_C10D_CHECK_NCCL") == "1";
  return std::make_shared<Adapter>(
      make, Adapter::Options{std::move(members), spec.rank, /*is_nccl=*/true, check_calls});
}

Connection connect_built_in(const BuiltIn& choice, const GroupSpec& spec, const Store& meeting,
                            const Patience& patience) {
  const Store bounded = meeting.with_deadline(patience.deadline());
  Mesh mesh(bounded, spec.rank, spec.global_ranks, spec.backend, patience);
  const Members members = mesh.roster().members();
  const std::string id = hex(mesh.roster().id);

  std::string chosen = "shm";
  std::unique_ptr<Transport> transport;
  try {
    if (choice.shm) transport = connect_shm(mesh, patience);
  } catch (const Unavailable&) {
    if (!choice.gloo) throw;
  }
  if (!transport && choice.gloo) {
    chosen = "gloo";
    transport = connect_gloo(mesh, PrefixStore(id + ".gloo", bounded), patience);
  }

  // Rank 0 has a link to everyone, so all have read the roster. The vote keeps a member that serves
  // the store from leaving while another still uses it.
  if (spec.rank == 0) forget_roster(bounded, mesh.roster());
  mesh.vote("", patience);

  Backends backends{.name = spec.backend};
  if (transport && choice.nccl) backends.name = "cpu:" + chosen + ",cuda:nccl";
  if (transport) backends.host = std::make_shared<Engine>(std::move(transport), members, spec.rank);
  if (choice.nccl) backends.device = make_nccl(spec, PrefixStore(id + ".nccl", meeting), members);
  return {std::move(backends), mesh.roster().id, spec.rank, members, mesh.take_links()};
}

/// Empty if it has none of its own.
std::string name_of(const TorchGroup& group) {
  try {
    const std::string name = group.name();
    return name == "undefined" || name == "custom" ? "" : name;
  } catch (const std::exception&) {
    return "";
  }
}

Members members_with_ranks(const std::vector<int>& global_ranks) {
  Members members;
  for (const int rank : global_ranks) members.push_back({rank});
  return members;
}

/// The rank, size and name are what the c10d group says they are.
Connection connection_over(const TorchGroup& group, std::vector<int> global_ranks,
                           Adapter::Options options) {
  const int rank = group.rank;
  const int size = group.size;
  if (size < 1 || size > kMaxWorldSize || rank < 0 || rank >= size) {
    throw InvalidArgument("the c10d group says that it is rank ", rank, " of ", size);
  }
  if (std::ssize(global_ranks) != size) global_ranks = all_ranks(size);
  options.members = members_with_ranks(global_ranks);
  options.rank = rank;
  const auto adapter = std::make_shared<Adapter>(group, options);
  return {{name_of(group), adapter, adapter}, random_id(), rank, options.members};
}

/// There is no rendezvous of ours: such a backend may not even have peers.
Connection connect_registered(const GroupSpec& spec, const Store& meeting) {
  // Members create a group equally often, so this count keeps its incarnations' keys apart.
  const PrefixStore counts("incarnations", meeting);
  const int64_t incarnation = counts.add(std::to_string(spec.rank), 1);
  const auto store = c10::make_intrusive<StoreView>(
      PrefixStore(std::to_string(incarnation), meeting), spec.timeout);

  const int size = static_cast<int>(spec.global_ranks.size());
  std::optional<TorchGroup> made;
  try {
    made = (*Registered::instance().all().at(spec.backend))(store, spec.rank, size, spec.timeout);
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    throw Unavailable("the factory of ", quote(spec.backend), " failed: ", message_of(error));
  }
  Connection connection =
      connection_over(*made, spec.global_ranks, {.check_calls = spec.check_calls});
  if (connection.backends.name.empty()) connection.backends.name = spec.backend;
  return connection;
}

}  // namespace

Connection connect_adopted(const TorchGroup& group, const std::vector<int>& global_ranks) {
  Connection connection = connection_over(group, global_ranks, {.owned = false});
  if (connection.backends.name.empty()) connection.backends.name = "adopted";
  return connection;
}

void register_backend(const std::string& name, BackendFactory factory) {
  const std::string canonical = lowercase(trim(name));
  if (canonical.empty() || !factory) throw InvalidArgument("a backend needs a name and a factory");
  if (find_built_in(canonical)) throw InvalidArgument(quote(name), " is a built-in backend");
  Registered::instance().add(canonical, std::move(factory));
}

std::string canonical_backend(std::string_view name) {
  std::string canonical = lowercase(trim(name));
  if (canonical.empty()) canonical = "auto";
  const auto is_registered = [&] { return Registered::instance().all().contains(canonical); };
  if (canonical == "nccl") {
    nccl_plugin();
  } else if (canonical == "shm") {
    if (const std::string reason = probe_shm(); !reason.empty())
      throw Unavailable("shm cannot run: ", reason);
  } else if (canonical == "mpi" && !is_registered()) {
    load_mpi_plugin();
  }
  if (!find_built_in(canonical) && !is_registered()) {
    throw InvalidArgument("unknown backend ", quote(name), "; the backends are ",
                          join(known_names()));
  }
  return canonical;
}

Connection connect(const GroupSpec& spec, const Store& meeting, const Patience& patience) {
  if (spec.backend == "null") {
    return {{.name = "null"}, random_id(), spec.rank, members_with_ranks(spec.global_ranks)};
  }
  const BuiltIn* built_in = find_built_in(spec.backend);
  return built_in ? connect_built_in(*built_in, spec, meeting, patience)
                  : connect_registered(spec, meeting);
}

std::map<std::string, std::string> probe_backends() {
  std::map<std::string, std::string> reasons;
  for (const std::string& name : known_names()) {
    try {
      reasons[canonical_backend(name)] = "";
    } catch (const Unavailable& error) {
      reasons[name] = error.detail();
    }
  }
  return reasons;
}

std::vector<std::string> available_backends() {
  std::vector<std::string> names;
  for (const auto& [name, reason] : probe_backends()) {
    if (reason.empty()) names.push_back(name);
  }
  return names;
}

}  // namespace dist_c10d
