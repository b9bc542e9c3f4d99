#include "frontend/connect.h"

#include "backend/c10d/blocking_backend.h"
#include "backend/c10d/nccl/connect.h"
#include "base/limits.h"
#include "base/process.h"
#include "base/text.h"
#include "frontend/backend_names.h"
#include "membership/rendezvous.h"
#include "store/c10d_store.h"
#include "store/concealed_store.h"

namespace dist_c10d {
namespace {

std::shared_ptr<GpuBackend> make_nccl(const GroupSpec& spec, const Store& store, Members members) {
  const bool check_calls = spec.check_calls || environment("DIST_C10D_CHECK_NCCL") == "1";
  return std::make_shared<Adapter>(
      nccl_communicator_factory(spec.name, store, spec.timeout),
      Adapter::Options{.members = std::move(members),
                       .rank = spec.rank,
                       .can = kNcclCapabilities,
                       .check_calls = check_calls,
                       .high_priority_stream = spec.high_priority_stream});
}

Connection connect_built_in(const BuiltIn& choice, const GroupSpec& spec, const Store& meeting,
                            const Deadline& deadline) {
  const Store bounded = meeting.with_deadline(deadline.time());
  Bootstrap bootstrap(bounded,
                      spec.credentials ? *spec.credentials : credentials_of_user(spec, deadline),
                      spec.rank, spec.global_ranks, spec.backend, spec.job, deadline);
  const Roster& roster = bootstrap.roster();
  Connection connection{{.name = spec.backend}, roster.id, spec.rank, roster.members()};
  const auto connect_backends = [&] {
    if (choice.has_cpu) {
      auto [chosen, backend] = connect_cpu(choice.transports, bootstrap, deadline);
      connection.backends.cpu = std::move(backend);
      if (choice.has_nccl) connection.backends.name = with_nccl(chosen.name());
    }
    if (choice.has_nccl) {
      const SignedStore own = SignedStore(meeting, roster.secret).within(hex(roster.id) + ".nccl");
      connection.backends.gpu = make_nccl(spec, concealed(own, spec.timeout), connection.members);
    }
    // All are linked, so all have read the roster.
    if (spec.rank == 0) forget_roster(bounded, roster);
  };
  connection.job = roster.job();
  connection.credentials =
      std::make_shared<Credentials>(Credentials::of_job(roster.secret.derive("job")));
  connection.overlay = bootstrap.establish(connect_backends, deadline);
  return connection;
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
  return {{name_of(group), std::make_shared<BlockingBackend>(adapter), adapter},
          random_id(),
          rank,
          options.members};
}

/// There is no rendezvous of ours: such a backend may not even have peers.
Connection connect_registered(const GroupSpec& spec, const Store& meeting) {
  // The members create a group of one size equally often, so this count keeps its incarnations'
  // keys apart, whatever other jobs have used the store.
  const int size = static_cast<int>(spec.global_ranks.size());
  const PrefixStore of_size(c10::str("of ", size), meeting);
  const int64_t incarnation = of_size.add(c10::str("incarnations of ", spec.rank), 1);
  const auto store = c10::make_intrusive<StoreView>(
      PrefixStore(std::to_string(incarnation), of_size), spec.timeout);

  const TorchGroup made = make_registered(spec.backend, store, spec.rank, size, spec.timeout);
  // MPI gives wrong values for calls that differ.
  Connection connection = connection_over(
      made, spec.global_ranks, {.check_calls = spec.check_calls || spec.backend == "mpi"});
  if (connection.backends.name.empty()) connection.backends.name = spec.backend;
  return connection;
}

}  // namespace

Credentials credentials_of_user(const GroupSpec& spec, const Deadline& deadline) {
  // A process that has nobody to meet leaves the home folder alone.
  return spec.global_ranks.size() == 1 ? Credentials::of_job(Key::random())
                                       : Credentials::of_user(deadline);
}

Connection connect(const GroupSpec& spec, const Store& meeting, const Deadline& deadline) {
  if (spec.backend == "null") {
    return {{.name = "null"}, random_id(), spec.rank, members_with_ranks(spec.global_ranks)};
  }
  const auto built_in = find_built_in(spec.backend);
  return built_in ? connect_built_in(*built_in, spec, meeting, deadline)
                  : connect_registered(spec, meeting);
}

Connection connect_adopted(const TorchGroup& group, const std::vector<int>& global_ranks) {
  Connection connection = connection_over(group, global_ranks, {.owned = false});
  if (connection.backends.name.empty()) connection.backends.name = "adopted";
  return connection;
}

}  // namespace dist_c10d
