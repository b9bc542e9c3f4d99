// Groups that are made from other groups.
#include <algorithm>
#include <utility>

#include "base/hash.h"
#include "base/limits.h"
#include "base/process.h"
#include "frontend/backend_names.h"
#include "frontend/init.h"
#include "membership/recovery.h"

namespace dist_c10d {
namespace {

void check_distinct(std::vector<int> ranks) {
  std::ranges::sort(ranks);
  if (const auto twice = std::ranges::adjacent_find(ranks); twice != ranks.end()) {
    throw InvalidArgument("rank ", *twice, " is listed twice");
  }
}

/// As the default group last agreed on them.
std::shared_ptr<const Credentials> credentials_of(const GroupSpec& spec) {
  const auto world = world_of(spec);
  return world ? world->spec().credentials : spec.credentials;
}

const std::string kGathering = "gathering";

/// Groups that merge share no group yet, so they find each other through the job's store. Each
/// group's first member adds its ranks to a list. Whoever fills the list tells everyone.
std::vector<int> gather_for_merge(const Group& group, const SignedStore& store, size_t size,
                                  const Deadline& deadline) {
  const std::vector<int>& ours = group.spec().global_ranks;
  const auto remove_ours = [&](std::vector<int>& ranks) {
    std::erase_if(ranks, [&](int rank) { return std::ranges::count(ours, rank) != 0; });
  };
  if (group.rank() == 0) {
    std::vector<int> complete;
    amend_rank_list(store, kGathering, [&](std::vector<int>& ranks) {
      ranks.insert(ranks.end(), ours.begin(), ours.end());
      complete = ranks.size() >= size ? std::exchange(ranks, {}) : std::vector<int>();
    });
    for (const int rank : complete) store.set(std::to_string(rank), encode(complete));
  }
  const std::string key = std::to_string(group.own_global_rank());
  std::optional<std::string> merged;
  if (!deadline.poll_until([&] { return (merged = store.peek(key)).has_value(); })) {
    if (group.rank() == 0) amend_rank_list(store, kGathering, remove_ours);
    throw StoreError("merging ", quote(group.name()), ": fewer than ", size,
                     " processes came within ", describe(deadline.timeout()));
  }
  store.erase(key);
  return decode<std::vector<int>>(*merged);
}

}  // namespace

std::shared_ptr<Group> world_of(const GroupSpec& spec) {
  const auto world = Frontend::current().find(kWorld);
  return world && spec.job != 0 && world->spec().job == spec.job ? world : nullptr;
}

Store store_of(const GroupSpec& spec) {
  if (!spec.store) throw Unavailable(quote(spec.name), " was adopted, and has no store to meet on");
  const auto world = world_of(spec);
  return world ? *world->spec().store : *spec.store;
}

SignedStore signed_store_of(const GroupSpec& spec) {
  const auto credentials = credentials_of(spec);
  return {store_of(spec), credentials ? credentials->key : Key()};
}

Connection connect_in_job(GroupSpec& spec, const Deadline& deadline) {
  spec.credentials = credentials_of(spec);
  const PrefixStore meeting(spec.name + "@" + hex(digest(spec.global_ranks)), store_of(spec));
  return connect(spec, meeting.with_timeout(spec.timeout), deadline);
}

ProcessGroup create_subgroup(const Group& parent, const std::vector<int>& global_ranks,
                             const GroupOptions& options) {
  Frontend& frontend = Frontend::current();
  // An adopted group has no store or backend of ours to pass on.
  const auto world = parent.spec().store ? nullptr : frontend.resolve(kWorld);
  const GroupSpec& inherited = world ? world->spec() : parent.spec();
  GroupSpec spec{
      .backend = options.backend.empty() ? inherited.backend : canonical_backend(options.backend),
      .global_ranks = global_ranks,
      .timeout = resolve_timeout(options.timeout, inherited.timeout),
      .high_priority_stream = options.high_priority_stream,
      .check_calls = options.check_calls,
      .store = store_of(inherited),
      .job = inherited.job,
      .credentials = inherited.credentials};
  check_distinct(global_ranks);
  spec.name = options.name ? *options.name : frontend.take_name(global_ranks);
  const auto self = std::ranges::find(global_ranks, parent.own_global_rank());
  if (self == global_ranks.end()) return ProcessGroup::inert(spec.name);
  spec.rank = static_cast<int>(self - global_ranks.begin());
  return frontend.create(std::move(spec), connect_in_job);
}

ProcessGroup new_group(std::vector<int> ranks, const GroupOptions& options) {
  const auto world = Frontend::current().get(kWorld);
  if (ranks.empty()) throw InvalidArgument("a group needs at least one rank");
  for (const int rank : ranks) world->group_rank(rank);
  std::ranges::sort(ranks);
  return create_subgroup(*world, ranks, options);
}

std::map<std::string, ProcessGroup> new_mesh(
    const std::vector<std::pair<std::string, int64_t>>& axes) {
  const Frontend& frontend = Frontend::current();
  const auto world = frontend.get(kWorld);
  std::map<std::string, ProcessGroup> groups;
  int64_t volume = 1;
  for (const auto& [name, extent] : axes) {
    if (extent < 1 || extent > kMaxWorldSize)
      throw InvalidArgument("the axis ", quote(name), " has size ", extent);
    if (frontend.find(name) || !groups.emplace(name, name).second) {
      throw InvalidArgument("a group named ", quote(name), " already exists");
    }
    volume = std::min(volume * extent, kMaxWorldSize + 1);
  }
  if (axes.empty() || volume != world->size()) {
    throw InvalidArgument("the mesh has ", axes.empty() ? 0 : volume, " places, but the world has ",
                          world->size(), " ranks");
  }

  int64_t stride = volume;
  for (const auto& [name, extent] : axes) {
    stride /= extent;
    const int64_t first = world->rank() - world->rank() / stride % extent * stride;
    std::vector<int> ranks(extent);
    for (int64_t i = 0; i < extent; ++i) ranks[i] = world->global_rank(first + i * stride);
    create_subgroup(*world, ranks, {.name = name});
  }
  return groups;
}

ProcessGroup ProcessGroup::merge(const std::string& name, int64_t size) const {
  if (inert_) return inert(name);
  const Frontend& frontend = Frontend::current();
  const auto group = frontend.get(*this);
  if (frontend.find(ProcessGroup(name).name()))
    throw InvalidArgument("a group named ", quote(name), " already exists");
  const auto world = frontend.find(kWorld);
  if (size < group->size() || size > (world ? world->size() : kMaxWorldSize)) {
    throw InvalidArgument("cannot merge the ", group->size(), " members of ", quote(name_),
                          " into a group of ", size);
  }
  const Duration timeout = group->spec().timeout;
  const SignedStore meeting = signed_store_of(group->spec())
                                  .with_timeout(timeout)
                                  .within(concat("merge ", size, " ", name));
  const Deadline deadline = frontend.deadline_in(
      timeout, [&] { group->watch().recovery()->check_alive(group->spec().global_ranks); });
  auto ranks = gather_for_merge(*group, meeting.with_deadline(deadline.time()), size, deadline);
  std::ranges::sort(ranks);
  if (std::ssize(ranks) != size) {
    throw InvalidArgument("the groups that merge into ", quote(name), " have ", ranks.size(),
                          " members, not ", size);
  }
  return create_subgroup(*group, ranks, {.name = name});
}

}  // namespace dist_c10d
