// Groups that meet on a store of their own, and so begin a job.
#include "frontend/init.h"

#include <algorithm>
#include <set>

#include "base/hash.h"
#include "base/limits.h"
#include "base/process.h"
#include "dist_c10d/setup.h"
#include "frontend/backend_names.h"
#include "membership/launcher.h"
#include "membership/url.h"
#include "store/tcp.h"

namespace dist_c10d {
namespace {

/// An argument, else the URL's value, else the launcher's.
template <class FromLauncher>
int64_t choose(int64_t given, std::optional<int64_t> from_url, FromLauncher from_launcher,
               const char* argument, const char* variable) {
  if (given != -1) return given;
  if (from_url) return *from_url;
  if (const auto value = from_launcher()) return *value;
  throw InvalidArgument(variable, " is not set; pass ", argument,
                        ", or start the program with dist-c10d launch, torchrun, mpirun or srun");
}

Endpoint find_endpoint(const InitUrl& url, const Launcher& launcher, int64_t rank) {
  if (url.scheme == InitUrl::Scheme::Tcp) {
    const bool is_agents = launcher.serves_store() && launcher.master_port() == url.port;
    return {url.host, url.port, rank == 0 && !is_agents};
  }
  const auto host = launcher.master_addr();
  const auto port = launcher.master_port();
  if (!host || !port) {
    throw InvalidArgument(
        host ? "MASTER_PORT" : "MASTER_ADDR",
        " is not set; it says where rank 0 serves the store. Set it, or pass init_method");
  }
  return {*host, static_cast<int>(*port), rank == 0 && !launcher.serves_store()};
}

Connection serve_job(GroupSpec& spec, Endpoint server, const Launcher& launcher,
                     const std::string& meeting, const Deadline& deadline) {
  const int64_t size = std::ssize(spec.global_ranks);
  // A store's server that runs out drops its callers, who cannot tell why.
  reserve_descriptors(2 * size);
  const std::optional<bool> spans_hosts = size == 1 ? false : launcher.spans_hosts(size);
  server.serves_other_hosts = spans_hosts.value_or(names_outward_interface());
  const Store store = open_tcp(server, deadline);
  try {
    return begin_job(spec, store, meeting, deadline);
  } catch (const StoreError& error) {
    if (spans_hosts == false || !store.connection().endpoint()->is_loopback_only ||
        deadline.lasts())
      throw;
    throw StoreError(
        error.detail(), "; ", server.host, " is a loopback address on ", host_name(),
        ", so if ranks are on other hosts, set GLOO_SOCKET_IFNAME to the job's interface");
  }
}

Connection join_rank_0(GroupSpec& spec, const Endpoint& server, const std::string& meeting,
                       const Deadline& deadline) {
  while (true) {
    const Store store = open_tcp(server, deadline).with_timeout(spec.timeout);
    try {
      const std::string mark = "dist_c10d." + hex(random_id());
      store.with_deadline(deadline.time()).set(mark, "");
      Connection connection = begin_job(spec, store, meeting, deadline);
      remember_job(server, mark);
      if (spec.origin) spec.origin->goes_with_rank_0 = true;
      return connection;
    } catch (const StoreError&) {
      // That may have been the last job's server, or a rank 0 that will be replaced.
      if (!store.connection().is_broken() || !deadline.lasts()) throw;
    }
  }
}

/// Whether it meets by our rendezvous.
bool has_rendezvous(const GroupSpec& spec) {
  return spec.backend != "null" && find_built_in(spec.backend);
}

/// Gives the spec the user's credentials, if it needs some and has none from its job.
void find_credentials(GroupSpec& spec, bool begins_job, bool is_on_store_of_rank_0,
                      const Deadline& deadline) {
  if (spec.credentials || !has_rendezvous(spec)) return;
  const std::string job_name = begins_job ? find_job_name(std::ssize(spec.global_ranks)) : "";
  Credentials own = credentials_of_user(spec, deadline);
  own.job_name = job_name;
  own.is_on_store_of_rank_0 = is_on_store_of_rank_0;
  spec.credentials = std::make_shared<Credentials>(std::move(own));
}

Connection meet_for_world(GroupSpec& spec, const InitOptions& options, const InitUrl& url,
                          const Deadline& deadline) {
  const Launcher launcher;
  const bool is_over_tcp = !options.store && url.scheme != InitUrl::Scheme::File;
  find_credentials(spec, /*begins_job=*/true, is_over_tcp && !launcher.serves_store(), deadline);
  // For a backend from others, only this keeps two jobs apart.
  const std::string meeting =
      spec.credentials ? kWorld : kWorld + find_job_name(std::ssize(spec.global_ranks));

  if (options.store) return begin_job(spec, *options.store, meeting, deadline);
  if (spec.backend == "null") return begin_job(spec, HashStore(), meeting, deadline);
  // The file stays: removing it could cut off a rank that has already initialised again.
  if (!is_over_tcp)
    return begin_job(spec, FileStore(url.path, -1, deadline.timeout()), meeting, deadline);
  const Endpoint server = find_endpoint(url, launcher, spec.rank);
  if (server.served_here) return serve_job(spec, server, launcher, meeting, deadline);
  if (launcher.serves_store())
    return begin_job(spec, open_tcp(server, deadline), meeting, deadline);
  outwait_last_job(server, deadline);
  return join_rank_0(spec, server, meeting, deadline);
}

ProcessGroup create_world(const InitOptions& options, std::shared_ptr<const Credentials> handed) {
  if (options.store && !options.init_method.empty()) {
    throw InvalidArgument("pass init_method or store, not both");
  }
  GroupSpec spec{.name = options.group_name.empty() ? kWorld : options.group_name,
                 .role = Role::World,
                 .backend = canonical_backend(options.backend),
                 .timeout = resolve_timeout(options.timeout, kStandardTimeout),
                 .credentials = std::move(handed)};
  const InitUrl url = InitUrl::parse(options.init_method);
  const Launcher launcher;
  const int64_t rank =
      choose(options.rank, url.rank, [&] { return launcher.rank(); }, "rank", "RANK");
  const int64_t size = choose(
      options.world_size, url.world_size, [&] { return launcher.size(); }, "world_size",
      "WORLD_SIZE");
  check_rank_and_size(rank, size);
  const bool is_alone_by_choice =
      spec.backend == "null" || options.world_size == 1 || url.world_size == 1;
  if (options.rank == -1 && !url.rank && !is_alone_by_choice) launcher.check_ranks_exist();
  spec.rank = static_cast<int>(rank);
  spec.global_ranks = all_ranks(static_cast<int>(size));
  return Frontend::current().create(std::move(spec),
                                    [&](GroupSpec& spec, const Deadline& deadline) {
                                      return meet_for_world(spec, options, url, deadline);
                                    });
}

}  // namespace

void check_rank_and_size(int64_t rank, int64_t size) {
  if (size < 1 || size > kMaxWorldSize) {
    throw InvalidArgument("the world size must be from 1 to ", kMaxWorldSize, ", not ", size);
  }
  if (rank < 0 || rank >= size) {
    throw InvalidArgument("rank ", rank, " is outside a world of size ", size);
  }
}

Connection begin_job(GroupSpec& spec, const Store& store, const std::string& meeting,
                     const Deadline& deadline) {
  const Store ours = PrefixStore("dist_c10d", store).with_timeout(spec.timeout);
  Connection connection = connect(spec, PrefixStore(meeting, ours), deadline);
  // Only our own rendezvous agrees on an id.
  spec.job = connection.job;
  spec.store = PrefixStore(spec.job == 0 ? meeting + ".job" : hex(spec.job), ours);
  if (spec.job != 0 && spec.role == Role::World)
    spec.origin = {store, meeting, false, spec.credentials};
  if (connection.credentials) spec.credentials = connection.credentials;
  return connection;
}

Connection meet_at_origin(GroupSpec& spec, const Deadline& deadline) {
  const auto [store, meeting, goes_with_rank_0, shown] = *spec.origin;
  Credentials again = *shown;
  again.is_rejoining = true;
  spec.credentials = std::make_shared<Credentials>(std::move(again));
  return goes_with_rank_0 ? join_rank_0(spec, *store.connection().endpoint(), meeting, deadline)
                          : begin_job(spec, store, meeting, deadline);
}

ProcessGroup init_process_group(const InitOptions& options) {
  return create_world(options, nullptr);
}

ProcessGroup init_with_key(const InitOptions& options, const Key& key) {
  return create_world(options, std::make_shared<Credentials>(Credentials::of_job(key)));
}

ProcessGroup create_on_store(const Store& store, int64_t rank, int64_t size,
                             const std::vector<int>& global_ranks, const GroupOptions& options,
                             Role role, std::shared_ptr<const Credentials> of_job) {
  check_rank_and_size(rank, size);
  Frontend& frontend = Frontend::current();
  GroupSpec spec{
      .role = role,
      .backend = canonical_backend(options.backend),
      .rank = static_cast<int>(rank),
      .global_ranks = global_ranks.empty() ? all_ranks(static_cast<int>(size)) : global_ranks,
      .timeout = resolve_timeout(options.timeout, kStandardTimeout),
      .high_priority_stream = options.high_priority_stream,
      .check_calls = options.check_calls,
      .credentials = std::move(of_job)};
  spec.name = options.name ? *options.name : frontend.take_number();
  // Processes count their unnamed groups differently, so the number is no part of this.
  const std::string meeting = options.name.value_or("") + "@" + hex(digest(global_ranks));
  return frontend.create(std::move(spec), [&](GroupSpec& spec, const Deadline& deadline) {
    const bool begins_job = role == Role::World || spec.name == kTorchWorld;
    find_credentials(spec, begins_job, /*is_on_store_of_rank_0=*/false, deadline);
    return begin_job(spec, store, meeting, deadline);
  });
}

ProcessGroup new_process_group_helper(int64_t size, int64_t rank,
                                      const std::vector<int>& group_ranks, const Store& store,
                                      const GroupOptions& options) {
  if (group_ranks.empty())
    return create_on_store(store, rank, size, {}, options,
                           Frontend::current().find(kWorld) ? Role::Plain : Role::World);

  Frontend& frontend = Frontend::current();
  const auto world = frontend.get(kWorld);
  const int self = world->own_global_rank();
  for (const int member : group_ranks) world->group_rank(member);
  if (std::ranges::count(group_ranks, self) == 0) {
    return ProcessGroup::inert(options.name ? *options.name : frontend.take_number());
  }
  check_rank_and_size(rank, size);
  if (std::ssize(group_ranks) != size ||
      std::ssize(std::set(group_ranks.begin(), group_ranks.end())) != size) {
    throw InvalidArgument("group_ranks [", describe_ranks(group_ranks), "] must list ", size,
                          " different ranks");
  }
  if (group_ranks[rank] != self) {
    throw InvalidArgument("this process is rank ", self, ", but group_ranks[", rank, "] is ",
                          group_ranks[rank]);
  }
  return create_on_store(store, rank, size, group_ranks, options, Role::Plain,
                         world->spec().credentials);
}

ProcessGroup new_standalone_group(int64_t size, int64_t rank, const Store& store,
                                  const GroupOptions& options) {
  return create_on_store(store, rank, size, {}, options, Role::Plain);
}

}  // namespace dist_c10d
