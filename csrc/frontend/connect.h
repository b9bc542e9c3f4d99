// From what a group is to be, to backends that reach its members.
#pragma once

#include "group/spec.h"

namespace dist_c10d {

struct TorchGroup;

/// Meets the other members under `meeting`, a part of the store that only they use at this time.
Connection connect(const GroupSpec& spec, const Store& meeting, const Deadline& deadline);

/// A connection that runs on a group which somebody else owns.
Connection connect_adopted(const TorchGroup& group, const std::vector<int>& global_ranks);

}  // namespace dist_c10d
