// Creating the groups that saved handles record, for a host that knows nothing of them.
#pragma once

#include "dist_c10d/process_group.h"

namespace dist_c10d {

/// DIST_C10D_AUTO_INIT. Throws `InvalidArgument` unless it is unset, 0 or 1.
bool wants_auto_init();

/// For a handle that one of torch's own loaders has read.
void note_for_first_call(const ProcessGroup& handle);

/// Creates its group, and those of all that have been noted. Ranks may use their groups in
/// different orders, but must create them in one.
void create_groups_at_first_call(const ProcessGroup& handle);

}  // namespace dist_c10d
