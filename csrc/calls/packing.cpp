#include "calls/packing.h"

#include <ATen/core/LegacyTypeDispatch.h>

namespace dist_c10d {
namespace {

/// Calls `visit` with each tensor, and with its columns of the matrix.
template <class Visit>
void for_each_part(const at::Tensor& matrix, at::TensorList tensors, Visit visit) {
  const at::AutoDispatchBelowADInplaceOrView unseen_by_autograd;
  int64_t column = 0;
  for (const at::Tensor& tensor : tensors) {
    const int64_t width = tensor.numel() / matrix.size(0);
    visit(tensor, matrix.narrow(1, column, width));
    column += width;
  }
}

}  // namespace

const at::Tensor& pack(Staging& staging, at::TensorList tensors, int64_t rows) {
  int64_t total = 0;
  for (const at::Tensor& tensor : tensors) total += tensor.numel();
  const at::Tensor& matrix = staging.scratch(tensors[0], {rows, total / rows});
  for_each_part(matrix, tensors, [](const at::Tensor& tensor, const at::Tensor& part) {
    part.copy_(tensor.reshape(part.sizes()));
  });
  return matrix;
}

void unpack(Stage& stage, const at::Tensor& matrix, at::TensorList tensors) {
  stage.then([matrix, tensors = tensors.vec()] {
    for_each_part(matrix, tensors, [](const at::Tensor& tensor, const at::Tensor& part) {
      copy_result(tensor, part.reshape(tensor.sizes()));
    });
  });
}

const at::Tensor& gather_packed(Stage& stage, at::TensorList inputs) {
  const at::Tensor& own = pack(stage, inputs);
  const at::Tensor& all = stage.scratch(own, {stage.size(), own.numel()});
  stage.all_gather(stage.write(all), stage.read(own));
  return all;
}

}  // namespace dist_c10d
