#pragma once

#include "calls/functional_call.h"

namespace dist_c10d {

/// Makes the call, with its derivatives, or puts it in the graph that is being made.
at::Tensor with_graph_derivatives(const FunctionalCall& call, const at::Tensor& x,
                                  const ProcessGroup& group);

}  // namespace dist_c10d
