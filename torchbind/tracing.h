#pragma once

#include "torchbind/binder.h"

namespace dist_c10d::torchbind {

/// Makes `torch.jit.trace` record the op, which by itself it does only for the dispatcher's.
Boxed with_tracing(const c10::FunctionSchema& schema, Boxed boxed);

}  // namespace dist_c10d::torchbind
