// Our collectives in terms of c10d's.
#pragma once

#include "backend/backend.h"
#include "backend/c10d/capabilities.h"
#include "dist_c10d/interop.h"

namespace dist_c10d {

/// Makes the calls and waits for them or, on a GPU, orders the current stream after them. There is
/// only one unless the backend can coalesce.
void run_on_c10d(c10d::ProcessGroup& group, c10::ArrayRef<Collective> calls, int rank,
                 const Capabilities& can);

/// The GPU messages that `start` posts progress together, and the current stream waits for them.
void coalesced(c10d::ProcessGroup& group, c10::function_ref<void()> start);

}  // namespace dist_c10d
