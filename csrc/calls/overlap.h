#pragma once

#include <ATen/core/Tensor.h>

namespace dist_c10d {

/// Whether two of the tensors' elements share memory, within one tensor or across them. Exact:
/// views that interleave, such as a matrix's columns, do not overlap.
bool elements_overlap(c10::ArrayRef<const at::Tensor*> tensors);

/// Whether the stretches of memory that two strided tensors lie in meet.
bool spans_overlap(const at::Tensor& a, const at::Tensor& b);

/// The bytes from a strided tensor's first element to the end of its last.
int64_t span_in_bytes(const at::Tensor& tensor);

}  // namespace dist_c10d
