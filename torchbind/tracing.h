#pragma once

#include "torchbind/binder.h"

namespace dist_c10d::torchbind {

/// Makes `torch.jit.trace` record the op, which by itself it does only for the dispatcher's. If it
/// gives ranks or a size, the trace passes them to `check_traced_answer`.
Boxed with_tracing(const c10::FunctionSchema& schema, Boxed boxed);

/// Throws `WrongShard` unless the answers are equal.
void check_traced_answer(const std::string& question, const std::vector<int64_t>& traced,
                         const std::vector<int64_t>& actual);

}  // namespace dist_c10d::torchbind
