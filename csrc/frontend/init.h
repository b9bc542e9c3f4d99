// Making groups: those that begin a job, in init.cpp, and those within one, in subgroup.cpp.
#pragma once

#include "dist_c10d/setup.h"
#include "frontend/frontend.h"
#include "store/signed_store.h"

namespace dist_c10d {

void check_rank_and_size(int64_t rank, int64_t size);

/// For processes that have been handed one `key`, and need neither the user's nor a job name.
ProcessGroup init_with_key(const InitOptions& options, const Key& key);

/// Connects under the key `meeting` of `store`, and gives the spec a secret and a part of the store
/// that no earlier job has used, for its subgroups and its successors.
Connection begin_job(GroupSpec& spec, const Store& store, const std::string& meeting,
                     const Deadline& deadline);

/// Connects a default group again where it began, with its members and any replacements.
Connection meet_at_origin(GroupSpec& spec, const Deadline& deadline);

/// `new_process_group_helper`, for a member. With no `global_ranks` they are the group ranks.
ProcessGroup create_on_store(const Store& store, int64_t rank, int64_t size,
                             const std::vector<int>& global_ranks, const GroupOptions& options,
                             Role role, std::shared_ptr<const Credentials> of_job = nullptr);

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
