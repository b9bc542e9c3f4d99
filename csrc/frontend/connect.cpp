#include "frontend/connect.h"

#include "backend/c10d/blocking_backend.h"
#include "backend/c10d/nccl/connect.h"
#include "base/limits.h"
#include "base/process.h"
#include "base/text.h"
#include "frontend/backend_names.h"
#include "membership/rendezvous.h"
#include "store/c10d_store.h"
#include "store/signed_store.h"

namespace dist_c10d {
namespace {

/// A member's parent is on its way to rank 0, so that none depends on a relay, which may leave.
std::vector<int> parents_in(const Topology& topology, int size) {
  std::vector<int> parents = {-1};
  for (int member = 1; member < size; ++member) parents.push_back(topology.next_hop(member, 0));
  return parents;
}

Connection connect_built_in(const BuiltIn& choice, const GroupSpec& spec, const Store& meeting,
                            const Deadline& deadline) {
  // False to compare no launches, and true to compare before launching.
  const auto checks = choice.has_nccl ? environment_switch("DIST_C10D_CHECK_NCCL") : std::nullopt;
  const bool check_calls = spec.check_calls || checks == true;
  const bool is_unchecked = checks == false && !check_calls;
  const Store bounded = meeting.with_deadline(deadline.time());
  Bootstrap bootstrap(
      bounded, spec.credentials ? *spec.credentials : credentials_of_user(spec, deadline),
      spec.rank, spec.global_ranks,
      // The members must agree on both.
      spec.backend + (is_unchecked ? " with DIST_C10D_CHECK_NCCL=0" : ""), spec.job, deadline);
  const Roster& roster = bootstrap.roster();
  Connection connection{{.name = spec.backend}, roster.id, spec.rank, roster.members()};
  const auto connect_backends = [&] {
    if (choice.has_cpu) {
      auto [chosen, backend] = connect_cpu(choice.transports, bootstrap, deadline);
      connection.backends.cpu = std::move(backend);
      if (choice.has_nccl) connection.backends.name = with_nccl(chosen.name());
    }
    // All are linked, so all have read the roster.
    if (spec.rank == 0) forget_roster(bounded, roster);
  };
  connection.job = roster.job();
  connection.credentials =
      std::make_shared<Credentials>(Credentials::of_job(roster.secret.derive("job")));
  connection.overlay = bootstrap.establish(connect_backends, deadline);
  if (!choice.has_nccl) return connection;

  const SignedStore own = SignedStore(meeting, roster.secret).within(hex(roster.id) + ".nccl");
  const int compared = is_unchecked ? 1 : static_cast<int>(connection.members.size());
  connection.backends.gpu = std::make_shared<Adapter>(
      nccl_communicator_factory(spec.name, concealed(own, spec.timeout), spec.timeout),
      Adapter::Options{.members = connection.members,
                       .rank = spec.rank,
                       .can = kNcclCapabilities,
                       .parents = parents_in(connection.overlay->topology(), compared),
                       .check_calls = check_calls,
                       .high_priority_stream = spec.high_priority_stream});
  return connection;
}

std::string name_of(const TorchGroup& group, const std::string& if_none) {
  try {
    const std::string name = group.name();
    return name.empty() || name == "undefined" || name == "custom" ? if_none : name;
  } catch (const std::exception&) {
    return if_none;
  }
}

Members members_with_ranks(const std::vector<int>& global_ranks) {
  return c10::fmap(global_ranks, [](int rank) { return Member{rank}; });
}

/// The rank, size and name are what the c10d group says they are.
Connection connection_over(const TorchGroup& group, const std::string& default_name,
                           std::vector<int> global_ranks, Adapter::Options options) {
  const int rank = group.rank;
  const int size = group.size;
  if (size < 1 || size > kMaxWorldSize || rank < 0 || rank >= size) {
    throw InvalidArgument("the c10d group says that it is rank ", rank, " of ", size);
  }
  if (std::ssize(global_ranks) != size) global_ranks = all_ranks(size);
  options.members = members_with_ranks(global_ranks);
  options.rank = rank;
  const auto adapter = std::make_shared<Adapter>(group, options);
  return {{name_of(group, default_name), std::make_shared<BlockingBackend>(adapter), adapter},
          random_id(),
          rank,
          options.members};
}

/// There is no rendezvous of ours: such a backend may not even have peers.
Connection connect_registered(const GroupSpec& spec, const Store& meeting) {
  // The members create a group of one size equally often, so this count keeps its incarnations'
  // keys apart, whatever other jobs have used the store.
  const int size = static_cast<int>(spec.global_ranks.size());
  const PrefixStore of_size(concat("of ", size), meeting);
  const int64_t incarnation = of_size.add(concat("incarnations of ", spec.rank), 1);
  const auto store = c10::make_intrusive<StoreView>(
      PrefixStore(std::to_string(incarnation), of_size), spec.timeout);

  const TorchGroup made = make_registered(spec.backend, store, spec.rank, size, spec.timeout);
  // MPI gives wrong values for calls that differ.
  return connection_over(made, spec.backend, spec.global_ranks,
                         {.check_calls = spec.check_calls || spec.backend == "mpi"});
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
  return connection_over(group, "adopted", global_ranks, {.owned = false});
}

}  // namespace dist_c10d
