#pragma once

#include <ATen/core/Tensor.h>

namespace dist_c10d {

/// Whether two of the tensors' elements share memory, within one tensor or across them. Exact:
/// views that interleave, such as a matrix's columns, do not overlap.
bool elements_overlap(c10::ArrayRef<const at::Tensor*> tensors);

/// The stretches of memory that some strided tensors lie in.
class Spans {
 public:
  explicit Spans(c10::ArrayRef<const at::Tensor*> tensors);
  /// How many of those stretches meet the one that this tensor lies in.
  int64_t count_meeting(const at::Tensor& tensor) const;

 private:
  // Each is sorted.
  c10::SmallVector<intptr_t, 4> begins_;
  c10::SmallVector<intptr_t, 4> ends_;
};

/// The bytes from a strided tensor's first element to the end of its last.
int64_t span_in_bytes(const at::Tensor& tensor);

}  // namespace dist_c10d
