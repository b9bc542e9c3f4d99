// Groups that merge share no group yet, so they find each other through the job's store.
#include <algorithm>
#include <utility>

#include "base/limits.h"
#include "base/wire.h"
#include "frontend/subgroup.h"
#include "store/rank_list.h"

namespace dist_c10d {
namespace {

const std::string kGathering = "gathering";

/// Each group's first member adds its ranks to a list. Whoever fills the list tells everyone.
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
  const std::string key = std::to_string(group.global_rank(group.rank()));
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
                                  .within(c10::str("merge ", size, " ", name));
  const Deadline deadline = frontend.deadline_in(
      timeout, [&] { group->watch().check_alive(group->spec().global_ranks); });
  auto ranks = gather_for_merge(*group, meeting.with_deadline(deadline.time()), size, deadline);
  std::ranges::sort(ranks);
  if (std::ssize(ranks) != size) {
    throw InvalidArgument("the groups that merge into ", quote(name), " have ", ranks.size(),
                          " members, not ", size);
  }
  return create_subgroup(*group, ranks, {.name = name});
}

}  // namespace dist_c10d
