#pragma once

#include "torchbind/convert.h"

namespace dist_c10d::torchbind {

/// Tells a `load` that is in progress on this thread of a handle that it has to check.
void note_unpickled(const c10::intrusive_ptr<Bound<ProcessGroup>>& handle);

}  // namespace dist_c10d::torchbind
