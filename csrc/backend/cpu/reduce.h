#pragma once

#include <c10/core/ScalarType.h>

#include "base/bytes.h"
#include "dist_c10d/types.h"

namespace dist_c10d {

bool is_defined(ReduceOp op, c10::ScalarType dtype);
/// It is not defined, but can be computed as NCCL does.
inline bool is_integer_average(ReduceOp op, c10::ScalarType dtype) {
  return op == ReduceOp::Avg && c10::isIntegralType(dtype, /*includeBool=*/false);
}

/// Combines the operands from first to last. Floats narrower than float32 accumulate in it and
/// round once, and NaN wins `Min` and `Max`. `result` may be one of the operands.
void reduce_in_order(std::span<const std::byte* const> operands, Bytes result,
                     c10::ScalarType dtype, ReduceOp op);

// The same reduction, with the same bits, one term at a time. A partial result has the width in
// which the dtype accumulates.

size_t partial_size(size_t term_size, c10::ScalarType dtype);
void accumulate(Bytes partial, ConstBytes term, bool is_first, c10::ScalarType dtype, ReduceOp op);
/// Uses up the partial result of `count` terms. `result` may begin where it does.
void conclude(Bytes partial, Bytes result, int count, c10::ScalarType dtype, ReduceOp op);

}  // namespace dist_c10d
