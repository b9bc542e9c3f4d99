// Several tensors of one dtype as one, for the calls that take many.
#pragma once

#include "calls/stage.h"

namespace dist_c10d {

/// The tensors' values as a matrix of `rows` rows, where the backend wants it. Each tensor is cut
/// into that many equal parts, and row `r` holds part `r` of each.
const at::Tensor& pack(Staging& staging, at::TensorList tensors, int64_t rows = 1);

/// The reverse, after the primitives so far.
void unpack(Stage& stage, const at::Tensor& matrix, at::TensorList tensors);

/// Gathers the members' packed inputs into a matrix with a row for each.
const at::Tensor& gather_packed(Stage& stage, at::TensorList inputs);

}  // namespace dist_c10d
