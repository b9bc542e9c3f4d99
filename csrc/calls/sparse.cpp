#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include "calls/call.h"

namespace dist_c10d {
namespace {

/// Every member's `rows`, of which member `r` has `counts[r]`.
at::Tensor gather_rows(Stage& stage, const at::Tensor& rows, at::IntArrayRef counts) {
  std::vector<int64_t> sizes = rows.sizes().vec();
  sizes[0] = c10::sum_integers(counts);
  const at::Tensor& all = stage.scratch(rows, sizes);
  const size_t row_bytes = c10::multiply_integers(rows.sizes().slice(1)) * rows.element_size();
  stage.all_gather(Stage::split(stage.write(all), counts, row_bytes), stage.read(stage.keep(rows)));
  stage.synchronize();
  return all;
}

/// Sets `tensor` to the sum of the members' entries, of which member `r` has `counts[r]`.
void add_up(const at::Tensor& tensor, const at::Tensor& indices, const at::Tensor& values,
            at::IntArrayRef counts) {
  // Each member's entries have distinct places, so adding member by member keeps to rank order.
  at::Tensor keys = at::zeros({indices.size(0)}, indices.options());
  for (int64_t dim = 0; dim < tensor.sparse_dim(); ++dim)
    keys = keys * tensor.size(dim) + indices.select(1, dim);
  const auto [distinct, places] = at::_unique(keys, /*sorted=*/true, /*return_inverse=*/true);
  std::vector<int64_t> sizes = values.sizes().vec();
  sizes[0] = distinct.numel();
  const at::Tensor sums =
      at::zeros(sizes, values.options().dtype(at::toOpMathType(values.scalar_type())));
  const Tensors places_by_member = places.split_with_sizes(counts);
  const Tensors values_by_member = values.to(sums.scalar_type()).split_with_sizes(counts);
  for (size_t member = 0; member < counts.size(); ++member) {
    sums.index_add_(0, places_by_member[member], values_by_member[member]);
  }
  const at::Tensor distinct_indices =
      indices.new_empty({distinct.numel(), indices.size(1)}).index_copy_(0, places, indices);

  const at::Tensor result = at::_sparse_coo_tensor_unsafe(
      distinct_indices.t().contiguous(), sums.to(tensor.scalar_type()), tensor.sizes(),
      tensor.options().device(sums.device()), /*is_coalesced=*/true);
  tensor.copy_(result);
}

void sum_sparse(Stage& stage, const at::Tensor& tensor) {
  const at::AutoDispatchBelowADInplaceOrView unseen_by_autograd;
  stage.agree_on(tensor);
  stage.agree_on(tensor.sizes().slice(0, tensor.sparse_dim()), at::kLong);
  const at::Tensor own = tensor.coalesce();
  const at::Tensor own_count = at::full({1}, own._nnz(), own._indices().options());
  const at::Tensor all_counts =
      gather_rows(stage, own_count, std::vector<int64_t>(stage.size(), 1));
  stage.then([&stage, &tensor, own, all_counts] {
    const at::IntArrayRef counts(stage.keep(all_counts.cpu()).const_data_ptr<int64_t>(),
                                 stage.size());
    const at::Tensor indices = gather_rows(stage, own._indices().t(), counts);
    const at::Tensor values = gather_rows(stage, own._values(), counts);
    stage.then([&tensor, indices, values, counts] { add_up(tensor, indices, values, counts); });
  });
}

}  // namespace

Work all_reduce_sparse(Call& call, const at::Tensor& tensor, ReduceOp op) {
  call.allow_sparse();
  call.reads_on_cpu();
  call.writes(tensor);
  call.reduces_with(op);
  if (op != ReduceOp::Sum)
    throw InvalidArgument("a sparse tensor can only be reduced with sum, not ", to_string(op));
  return call.run([](Stage& stage, const at::Tensor& tensor) { sum_sparse(stage, tensor); },
                  tensor);
}

}  // namespace dist_c10d
