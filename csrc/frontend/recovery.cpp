// Reconnecting a group, with all of its members or with those that are left.
#include <algorithm>
#include <set>

#include "base/wire.h"
#include "frontend/subgroup.h"

namespace dist_c10d {
namespace {

GroupSpec spec_without(const Group& group, const std::vector<int>& excluded) {
  GroupSpec spec = group.spec();
  store_of(spec);
  const int self = group.global_rank(group.rank());
  for (const int rank : excluded) {
    group.group_rank(rank);
    if (rank == self) {
      throw InvalidArgument("rank ", rank,
                            " cannot exclude itself; only those who stay call shrink");
    }
    std::erase(spec.global_ranks, rank);
  }
  spec.rank =
      static_cast<int>(std::ranges::find(spec.global_ranks, self) - spec.global_ranks.begin());
  return spec;
}

/// The ranks that any survivor knows to have failed. It lies in the store and only grows, so all
/// come to read the same.
class Casualties {
 public:
  explicit Casualties(const Group& group)
      : group_(group),
        store_(store_of(group.spec()).with_timeout(group.spec().timeout)),
        key_("failed in " + hex(group.id())) {}

  /// Adds those that this member knows of, and returns all.
  std::vector<int> update() const {
    const int self = group_.global_rank(group_.rank());
    for (std::string seen = store_.compare_set(key_, "", encode(std::vector<int>()));;) {
      const auto listed = decode<std::vector<int>>(seen);
      if (std::ranges::count(listed, self) != 0) {
        throw Aborted("shrinking ", quote(group_.name()), ": the others have found that rank ",
                      self, " failed, and go on without it");
      }
      std::set<int> all(listed.begin(), listed.end());
      for (const int rank : group_.watch().failed_ranks()) {
        if (rank != self) all.insert(rank);
      }
      if (all.size() == listed.size()) return listed;
      seen = store_.compare_set(key_, seen, encode(all));
    }
  }

 private:
  const Group& group_;
  const Store store_;
  const std::string key_;
};

}  // namespace

void ProcessGroup::rebuild() const { shrink(std::vector<int>()); }

void ProcessGroup::shrink(const std::vector<int>& exclude_ranks) const {
  if (inert_) return;
  Frontend& frontend = Frontend::current();
  const auto group = frontend.get(*this);
  frontend.reconnect(group, spec_without(*group, exclude_ranks), connect_in_job);
}

void ProcessGroup::shrink() const {
  if (inert_) return;
  Frontend& frontend = Frontend::current();
  const auto group = frontend.get(*this);
  if (!group->watch().has_links()) {
    throw Unavailable("nobody watches the members of ", quote(name_),
                      ", so shrink needs the ranks to exclude");
  }
  const Casualties casualties(*group);
  // Members that go by different lists meet in different places, until each has seen the longest.
  for (Deadline limit(group->spec().timeout);;) {
    const std::vector<int> failed = casualties.update();
    const auto while_list_stands = [&](GroupSpec& spec, const Deadline& deadline) {
      return connect_in_job(spec, Deadline(deadline.remaining(), [&] {
                              deadline.lasts();
                              if (casualties.update() != failed)
                                throw PeerLost("another member has failed");
                            }));
    };
    try {
      return frontend.reconnect(group, spec_without(*group, failed), while_list_stands);
    } catch (const Error& error) {
      const bool is_loss = error.kind() == ErrorKind::PeerLost;
      if (!is_loss && error.kind() != ErrorKind::StoreError) throw;
      if (casualties.update() != failed) {
        limit = Deadline(group->spec().timeout);
      } else if (!is_loss || !limit.lasts()) {
        throw;
      }
    }
  }
}

}  // namespace dist_c10d
