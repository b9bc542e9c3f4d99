#include "calls/functional_call.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "base/text.h"
#include "dist_c10d/embedding.h"

namespace dist_c10d {
namespace {

using c10::SymInt;
using enum FunctionalKind;

/// In the order of `FunctionalKind`.
constexpr auto kTraits = std::to_array<FunctionalTraits>({
    {.name = "all_reduce", .adjoint = AllReduce, .reduces = true},
    {.name = "all_gather", .adjoint = ReduceScatter, .join = "sizes"},
    {.name = "reduce_scatter", .adjoint = AllGather, .reduces = true, .split = "sizes"},
    {.name = "broadcast", .adjoint = SumToRoot},
    {.name = "reduce", .adjoint = Broadcast, .reduces = true},
    {.name = "all_to_all_single",
     .adjoint = AllToAll,
     .split = "input_split_sizes",
     .join = "output_split_sizes"},
    {.name = "shard_dim_all_to_all",
     .adjoint = ShardDimAllToAll,
     .split = "a tensor padded to fit",
     .join = "a tensor padded to fit"},
    {.name = "copy_to_group", .adjoint = ReduceFromGroup, .is_collective = false},
    {.name = "reduce_from_group", .adjoint = CopyToGroup, .reduces = true},
    {.name = "gather_from_group", .adjoint = SliceForGroup, .join = "sizes"},
    {.name = "slice_for_group",
     .adjoint = GatherFromGroup,
     .is_collective = false,
     .split = "sizes"},
    {.name = "send_recv", .adjoint = SendRecv, .is_collective = false},
    {.name = "exchange", .adjoint = Exchange, .split = "counts", .join = "counts"},
});

/// What depends on sizes that are known only at run time becomes an assertion in the graph.
/// Plain sizes are spared the call into libtorch.
bool holds(const c10::SymBool& condition) {
  return condition.is_heap_allocated() ? condition.expect_true(__FILE__, __LINE__)
                                       : condition.as_bool_unchecked();
}

int64_t checked_dim(c10::SymIntArrayRef shape, int64_t batch_dims, int64_t dim) {
  const int64_t dims = std::ssize(shape) - batch_dims;
  if (dim < -dims || dim >= dims)
    throw InvalidArgument("a tensor of shape ", shape.slice(batch_dims), " has no dimension ", dim);
  return batch_dims + (dim < 0 ? dim + dims : dim);
}

/// Returns their sum.
SymInt check_sizes(c10::SymIntArrayRef sizes, int members, const char* what) {
  if (std::ssize(sizes) != members)
    throw InvalidArgument(what, " has ", sizes.size(), " items, but needs ", members);
  constexpr int64_t kBeyondAnyMemory = int64_t{1} << 46;
  for (const SymInt& size : sizes) {
    if (!holds(size.sym_ge(0)) || size.maybe_as_int() > kBeyondAnyMemory)
      throw InvalidArgument(what, " ", sizes, " must not be negative, or beyond any memory");
  }
  return std::accumulate(sizes.begin(), sizes.end(), SymInt(0));
}

/// Divides `extent` among the members, and leaves this one's part in it.
Parts divide(SymInt& extent, c10::SymIntArrayRef sizes, Place place, const char* what) {
  if (sizes.empty()) {
    if (!holds((extent % place.size).sym_eq(0)))
      throw InvalidArgument(extent, " does not divide among ", place.size, " ranks; give ", what);
    extent = extent / place.size;
    return Parts(place.size, extent);
  }
  if (!holds(check_sizes(sizes, place.size, what).sym_eq(extent)))
    throw InvalidArgument(what, " ", sizes, " must add up to ", extent);
  if (place.rank >= 0) extent = sizes[place.rank];
  return {sizes.begin(), sizes.end()};
}

/// The reverse: `extent` is this member's part, and becomes the whole.
Parts combine(SymInt& extent, c10::SymIntArrayRef sizes, Place place, const char* what) {
  if (sizes.empty()) return Parts(place.size, std::exchange(extent, extent * place.size));
  const SymInt own = std::exchange(extent, check_sizes(sizes, place.size, what));
  if (place.rank >= 0 && !holds(sizes[place.rank].sym_eq(own))) {
    throw InvalidArgument(what, " gives this rank ", sizes[place.rank], ", but its own part has ",
                          own);
  }
  return {sizes.begin(), sizes.end()};
}

}  // namespace

FunctionalKind functional_kind_named(std::string_view name) {
  const auto* found = std::ranges::find(kTraits, name, &FunctionalTraits::name);
  if (found == kTraits.end()) throw InvalidArgument("there is no functional call ", quote(name));
  return static_cast<FunctionalKind>(found - kTraits.begin());
}

const FunctionalTraits& FunctionalCall::traits() const {
  return kTraits[static_cast<size_t>(kind)];
}

void FunctionalCall::check_op() const {
  if (is_derivative && op != ReduceOp::Sum && op != ReduceOp::Avg) {
    throw InvalidArgument("only sum and avg have a derivative, not ", to_string(op),
                          "; detach the input");
  }
}

Shapes FunctionalCall::check(const at::Tensor& x, Place place) const {
  check_op();
  const c10::SymIntArrayRef input = x.sym_sizes();
  Shapes shapes;
  shapes.result.append(input.begin(), input.end());
  if (const char* what = traits().split) {
    shapes.split_dim = checked_dim(input, batch_dims, split.dim);
    shapes.sent = divide(shapes.result[shapes.split_dim], split.sizes, place, what);
  }
  if (const char* what = traits().join) {
    shapes.join_dim = checked_dim(input, batch_dims, join.dim);
    shapes.received = combine(shapes.result[shapes.join_dim], join.sizes, place, what);
  }
  return shapes;
}

void FunctionalCall::add_label(std::string_view words) {
  batching.append(batching.empty() ? "" : ", ").append(words);
}

FunctionalCall FunctionalCall::adjoint() const {
  FunctionalCall reverse = *this;
  reverse.kind = traits().adjoint;
  reverse.is_derivative = true;
  reverse.add_label(kGradientLabel);
  std::swap(reverse.split, reverse.join);
  std::swap(reverse.src, reverse.dst);
  if (kind == ReduceScatter && op == ReduceOp::Avg) reverse.op = ReduceOp::Sum;
  return reverse;
}

void refuse(const FunctionalCall& call, const ProcessGroup& group, const Error& error) {
  if (!call.traits().is_collective) throw_error(error.kind(), error.detail());
  embedding::refuse_collective(call.traits().name, group, error);
}

}  // namespace dist_c10d
