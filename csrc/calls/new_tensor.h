#pragma once

#include <ATen/core/Tensor.h>

namespace dist_c10d {

/// `at::empty` on the CPU, without what would take a good part of a small call's time: the
/// dispatcher, and `posix_memalign`.
at::Tensor new_cpu_tensor(at::IntArrayRef sizes, at::ScalarType dtype);

}  // namespace dist_c10d
