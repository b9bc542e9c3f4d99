// Functional calls under autograd, forward mode and the transforms of torch.func.
#pragma once

#include "calls/functional_call.h"

namespace dist_c10d {

/// `move(call, x, group)`, with whatever derivatives and batches `x` has.
at::Tensor with_derivatives(Mover move, const FunctionalCall& call, const at::Tensor& x,
                            const ProcessGroup& group);

}  // namespace dist_c10d
