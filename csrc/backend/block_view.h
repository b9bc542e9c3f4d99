#pragma once

#include <ATen/core/Tensor.h>

#include "backend/backend.h"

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

/// The blocks as one, if they follow each other in one tensor.
inline std::optional<Block> joined(const Blocks& blocks) {
  Block whole;
  for (const Block& block : blocks) {
    if (block.tensor == nullptr) continue;
    if (whole.tensor == nullptr) whole = {block.tensor, block.bytes.first(0)};
    if (block.tensor != whole.tensor || block.bytes.data() != whole.bytes.data() + whole.size()) {
      return std::nullopt;
    }
    whole.bytes = {whole.bytes.data(), whole.size() + block.size()};
  }
  return whole.tensor != nullptr ? std::optional(whole) : std::nullopt;
}

}  // namespace dist_c10d
