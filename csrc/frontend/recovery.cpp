// Reconnecting a group: with all of its members, with replacements, or with those that are left.
#include "membership/recovery.h"

#include <algorithm>
#include <set>

#include "frontend/init.h"

namespace dist_c10d {
namespace {

GroupSpec spec_without(const Group& group, const std::vector<int>& excluded) {
  GroupSpec spec = group.spec();
  spec.store = store_of(spec);
  const int self = group.own_global_rank();
  for (const int rank : excluded) {
    group.group_rank(rank);
    if (rank == self) {
      throw InvalidArgument("rank ", rank,
                            " cannot exclude itself; only those who stay call shrink");
    }
    std::erase(spec.global_ranks, rank);
    spec.origin.reset();
  }
  spec.rank =
      static_cast<int>(std::ranges::find(spec.global_ranks, self) - spec.global_ranks.begin());
  return spec;
}

void reconnect(const std::shared_ptr<Group>& group, const GroupSpec& spec,
               const std::function<void()>& check) {
  Frontend::current().reconnect(group, spec, spec.origin ? meet_at_origin : connect_in_job, check);
}

/// Waits for whoever comes with a member's number.
void rebuild_world(const std::shared_ptr<Group>& world) {
  try {
    reconnect(world, world->spec(), [] {});
  } catch (const StoreError& error) {
    try {
      world->watch().recovery()->check_alive(world->spec().global_ranks);
    } catch (const PeerLost& loss) {
      throw PeerLost(loss.detail(), ", and was not replaced: ", error.detail());
    }
    throw;
  }
}

/// For a default group that is newer than `group`, and so may have admitted replacements.
void rebuild_with_members_of(const Group& world, const std::shared_ptr<Group>& group) {
  const std::set<int> in_world(world.spec().global_ranks.begin(), world.spec().global_ranks.end());
  std::vector<int> current;
  std::vector<int> left_out;
  for (const int rank : group->spec().global_ranks)
    (in_world.contains(rank) ? current : left_out).push_back(rank);
  reconnect(group, spec_without(*group, {}), [&] {
    world.watch().recovery()->check_alive(current);
    group->watch().recovery()->check_alive(left_out);
  });
}

/// Adds the ranks that this member knows to have failed to a list in the store, and returns that.
/// It only grows, so all survivors come to read the same.
std::vector<int> share_failed_ranks(const Group& group) {
  const int self = group.own_global_rank();
  const SignedStore store = signed_store_of(group.spec()).with_timeout(group.spec().timeout);
  return amend_rank_list(store, "failed in " + hex(group.id()), [&](std::vector<int>& listed) {
    std::set<int> all(listed.begin(), listed.end());
    if (all.contains(self)) {
      throw Aborted("shrinking ", quote(group.name()), ": the others have found that rank ", self,
                    " failed, and go on without it");
    }
    for (const int rank : group.watch().recovery()->failed_ranks()) {
      if (rank != self) all.insert(rank);
    }
    listed.assign(all.begin(), all.end());
  });
}

}  // namespace

void ProcessGroup::rebuild() const {
  if (inert_) return;
  const auto group = Frontend::current().get(*this);
  if (group->spec().origin) return rebuild_world(group);
  const auto world = world_of(group->spec());
  if (world && world->serial() > group->serial()) return rebuild_with_members_of(*world, group);
  try {
    shrink(std::vector<int>());
  } catch (const PeerLost& loss) {
    if (!world || !world->spec().origin) throw;
    throw PeerLost(loss.detail(), "; to admit a replacement, rebuild the default group first");
  }
}

void ProcessGroup::shrink(const std::vector<int>& exclude_ranks) const {
  if (inert_) return;
  const auto group = Frontend::current().get(*this);
  const GroupSpec spec = spec_without(*group, exclude_ranks);
  reconnect(group, spec, [&] { group->watch().recovery()->check_alive(spec.global_ranks); });
}

void ProcessGroup::shrink() const {
  if (inert_) return;
  const auto group = Frontend::current().get(*this);
  if (!group->watch().has_links()) {
    throw Unavailable("nobody watches the members of ", quote(name_),
                      ", so shrink needs the ranks to exclude");
  }
  // Members that go by different lists meet in different places, until each has seen the longest.
  std::vector<int> failed = share_failed_ranks(*group);
  for (Deadline limit(group->spec().timeout);;) {
    const GroupSpec spec = spec_without(*group, failed);
    auto last_look = Clock::now();
    const auto while_list_stands = [&] {
      group->watch().recovery()->check_alive(spec.global_ranks);
      if (Clock::now() < last_look + timing::kBetweenLooksAtFailures) return;
      last_look = Clock::now();
      if (share_failed_ranks(*group) != failed) throw PeerLost("another member has failed");
    };
    try {
      return reconnect(group, spec, while_list_stands);
    } catch (const Error& error) {
      const bool is_loss = error.kind() == ErrorKind::PeerLost;
      if (!is_loss && error.kind() != ErrorKind::StoreError) throw;
      if (auto longer = share_failed_ranks(*group); longer != failed) {
        failed = std::move(longer);
        limit = Deadline(group->spec().timeout);
      } else if (!is_loss || !limit.lasts()) {
        throw;
      }
    }
  }
}

}  // namespace dist_c10d
