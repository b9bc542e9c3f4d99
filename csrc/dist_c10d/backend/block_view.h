#pragma once

#include <ATen/core/Tensor.h>

#include "dist_c10d/backend/backend.h"

namespace dist_c10d {

/// The block as a tensor with no autograd history: of the same shape if it is all of its tensor,
/// and otherwise flat.
inline at::Tensor view_of(const Block& block) {
  const at::Tensor& tensor = *block.tensor;
  if (block.size() == tensor.nbytes()) return tensor.variable_data();
  const int64_t width = tensor.element_size();
  const int64_t offset =
      block.bytes.data() - static_cast<const std::byte*>(tensor.const_data_ptr());
  return tensor.variable_data().as_strided({std::ssize(block.bytes) / width}, {1},
                                           tensor.storage_offset() + offset / width);
}

}  // namespace dist_c10d
