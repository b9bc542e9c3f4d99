#pragma once

#include "base/key.h"
#include "dist_c10d/setup.h"
#include "frontend/frontend.h"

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

}  // namespace dist_c10d
