// From what a group is to be, to backends that reach its members.
#pragma once

#include "group/spec.h"

namespace dist_c10d {

struct TorchGroup;

/// What this process shows when it has nothing from its job.
Credentials credentials_of_user(const GroupSpec& spec, const Deadline& deadline);

/// Meets the other members under `meeting`, a part of the store that anybody may write to.
Connection connect(const GroupSpec& spec, const Store& meeting, const Deadline& deadline);

/// A connection that runs on a group which somebody else owns.
Connection connect_adopted(const TorchGroup& group, const std::vector<int>& global_ranks);

}  // namespace dist_c10d
