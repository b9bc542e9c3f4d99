#include "calls/overlap.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <numeric>

namespace dist_c10d {
namespace {

struct Extent {
  const at::Tensor* tensor;
  intptr_t begin;
  intptr_t end;
};

Extent extent_of(const at::Tensor& tensor) {
  const auto begin = reinterpret_cast<intptr_t>(tensor.const_data_ptr());
  return {&tensor, begin, begin + span_in_bytes(tensor)};
}

/// True if each stride steps over all that the smaller ones span, as in any slice or transpose.
bool is_plainly_disjoint(const at::Tensor& tensor) {
  if (tensor.is_non_overlapping_and_dense()) return true;
  c10::SmallVector<std::pair<int64_t, int64_t>, 8> dimensions;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) > 1) dimensions.emplace_back(tensor.stride(dim), tensor.size(dim));
  }
  std::ranges::sort(dimensions);
  int64_t span = 1;
  for (const auto& [stride, size] : dimensions) {
    if (stride < span) return false;
    span += stride * (size - 1);
  }
  return true;
}

/// Paints every element on a map of the memory, and sees whether the paint adds up.
bool overlap_when_painted(c10::ArrayRef<Extent> extents, intptr_t end) {
  const intptr_t begin = extents.front().begin;
  int64_t unit = 0;
  int64_t bytes = 0;
  for (const Extent& extent : extents) {
    unit = std::gcd(std::gcd(unit, extent.tensor->element_size()), extent.begin - begin);
    bytes += extent.tensor->numel() * extent.tensor->element_size();
  }
  if (bytes > end - begin) return true;

  const at::Tensor map = at::zeros({(end - begin) / unit}, at::kBool);
  for (const Extent& extent : extents) {
    const int64_t width = extent.tensor->element_size() / unit;
    std::vector<int64_t> sizes = extent.tensor->sizes().vec();
    std::vector<int64_t> strides = extent.tensor->strides().vec();
    for (int64_t& stride : strides) stride *= width;
    sizes.push_back(width);
    strides.push_back(1);
    map.as_strided(sizes, strides, (extent.begin - begin) / unit).fill_(true);
  }
  return map.count_nonzero().item<int64_t>() * unit != bytes;
}

}  // namespace

int64_t span_in_bytes(const at::Tensor& tensor) {
  if (tensor.is_contiguous()) return tensor.numel() * tensor.element_size();
  return static_cast<int64_t>(
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize()));
}

[[gnu::noinline]] bool elements_overlap(c10::ArrayRef<const at::Tensor*> tensors) {
  c10::SmallVector<Extent, 8> extents;
  for (const at::Tensor* tensor : tensors) {
    if (!tensor->is_sparse() && tensor->numel() != 0) extents.push_back(extent_of(*tensor));
  }
  std::ranges::sort(extents, {}, &Extent::begin);

  // Only runs of tensors whose extents touch need a closer look.
  for (size_t first = 0, last = 0; first < extents.size(); first = last) {
    intptr_t end = extents[first].end;
    for (++last; last < extents.size() && extents[last].begin < end; ++last) {
      end = std::max(end, extents[last].end);
    }
    if (last == first + 1 && is_plainly_disjoint(*extents[first].tensor)) continue;
    if (overlap_when_painted({&extents[first], last - first}, end)) return true;
  }
  return false;
}

Spans::Spans(c10::ArrayRef<const at::Tensor*> tensors) {
  for (const at::Tensor* tensor : tensors) {
    if (tensor->numel() == 0) continue;
    const Extent extent = extent_of(*tensor);
    begins_.push_back(extent.begin);
    ends_.push_back(extent.end);
  }
  std::ranges::sort(begins_);
  std::ranges::sort(ends_);
}

int64_t Spans::count_meeting(const at::Tensor& tensor) const {
  if (tensor.numel() == 0) return 0;
  const Extent extent = extent_of(tensor);
  const int64_t begun = std::ranges::lower_bound(begins_, extent.end) - begins_.begin();
  const int64_t ended = std::ranges::upper_bound(ends_, extent.begin) - ends_.begin();
  return begun - ended;
}

}  // namespace dist_c10d
