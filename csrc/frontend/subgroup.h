#pragma once

#include "dist_c10d/setup.h"
#include "frontend/frontend.h"
#include "store/signed_store.h"

namespace dist_c10d {

/// The live default group of the spec's job, or null.
std::shared_ptr<Group> world_of(const GroupSpec& spec);

/// The job's part of the store, as the default group last found it. Throws `Unavailable` for an
/// adopted group.
Store store_of(const GroupSpec& spec);

/// The same, signed with the job's secret. A job on a backend from others has none.
SignedStore signed_store_of(const GroupSpec& spec);

/// Connects in a part of the job's store that follows from the group's name and ranks.
Connection connect_in_job(GroupSpec& spec, const Deadline& deadline);

/// Creates a group of these global ranks, in this order, with the store of `parent`, and with its
/// backend and timeout unless the options give others. A non-member gets an inert handle.
ProcessGroup create_subgroup(const Group& parent, const std::vector<int>& global_ranks,
                             const GroupOptions& options);

}  // namespace dist_c10d
