#pragma once

#include "dist_c10d/setup.h"
#include "frontend/frontend.h"

namespace dist_c10d {

/// The job's part of the store. Throws `Unavailable` for an adopted group.
const Store& store_of(const GroupSpec& spec);

/// Connects in a part of the job's store that follows from the group's name and ranks.
Connection connect_in_job(GroupSpec& spec, const Deadline& deadline);

/// Creates a group of these global ranks, in this order, with the store of `parent`, and with its
/// backend and timeout unless the options give others. A non-member gets an inert handle.
ProcessGroup create_subgroup(const Group& parent, const std::vector<int>& global_ranks,
                             const GroupOptions& options);

}  // namespace dist_c10d
