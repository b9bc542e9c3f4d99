// Our blocks as tensors that c10d's backends take.
#pragma once

#include <torch/csrc/distributed/c10d/Types.hpp>

#include "backend/backend.h"

namespace dist_c10d {

inline at::Tensor flat(const at::Tensor& dense) { return dense.as_strided({dense.numel()}, {1}); }

/// The block as a tensor that any backend can move: as bytes, if its dtype is an unusual one.
at::Tensor movable_view(const Block& block);

/// A reduction's blocks as numbers that c10d can combine, with the same result.
class Operands {
 public:
  explicit Operands(const Collective& call) : call_(call) {}

  c10d::ReduceOp op() const;
  /// It may be a copy.
  at::Tensor of(const Block& block) const;
  /// The input's values in a tensor that may be overwritten, and that is the output if it can be.
  at::Tensor accumulator(const Block& input, const Block& output) const;
  void store(const at::Tensor& result, const Block& block) const;

 private:
  bool compares_uint64() const;

  const Collective& call_;
};

}  // namespace dist_c10d
