#pragma once

#include "calls/functional_call.h"

namespace dist_c10d {

/// The `Mover` of functional calls that run now, on the library's own groups.
at::Tensor out_of_place(const FunctionalCall& functional, const at::Tensor& x,
                        const ProcessGroup& group);

}  // namespace dist_c10d
