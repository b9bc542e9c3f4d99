// `dist_c10d_graph::functional`: any functional call, as the fields of a `FunctionalCall`.
// And `expect`, which checks the ranks and the size that a graph has made constants of.
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "calls/functional_call.h"
#include "frontend/frontend.h"
#include "ops/graph_op.h"

namespace dist_c10d {
namespace {

using at::Tensor;
using c10::DispatchKey;

Tensor move_now(const FunctionalCall& call, const Tensor& x, const ProcessGroup& group) {
  return out_of_place(call, x, group).contiguous();
}

Tensor shape_only(const FunctionalCall& call, const Tensor& x, const ProcessGroup& group) {
  return x.new_empty_symint(call.check(x, {group.expected_rank(), group.expected_size()}).result);
}

template <Mover Move>
Tensor kernel(std::string_view group, int64_t rank, int64_t size, std::string_view name,
              const Tensor& x, std::string_view op, MaybeInt src, MaybeInt group_src, MaybeInt dst,
              MaybeInt group_dst, int64_t split_dim, at::OptionalSymIntArrayRef split_sizes,
              int64_t join_dim, at::OptionalSymIntArrayRef join_sizes, int64_t batch_dims,
              std::string_view batching, int64_t shard_set) {
  const FunctionalCall call{.spec = &functional_named(name),
                            .op = parse_reduce_op(op),
                            .src = either_rank("src", src, group_src),
                            .dst = either_rank("dst", dst, group_dst),
                            .split = {split_dim, Parts(or_empty(split_sizes))},
                            .join = {join_dim, Parts(or_empty(join_sizes))},
                            .batch_dims = batch_dims,
                            .batching = std::string(batching)};
  return with_handle(group, rank, size, shard_set,
                     [&](const ProcessGroup& handle) { return Move(call, x, handle); });
}

/// Puts the call in the graph that is being made, if one is.
Tensor move_or_record(const FunctionalCall& call, const Tensor& x, const ProcessGroup& group) {
  const bool is_watched = is_symbolic(x) || x.key_set().has(DispatchKey::Functionalize) ||
                          c10::impl::dispatch_mode_enabled();
  if (!is_watched) return move_now(call, x, group);
  static const auto op = find_op<kernel<move_now>>("functional");
  const auto named = [](const std::optional<Rank>& peer, bool is_global) {
    return peer && peer->is_global == is_global ? MaybeInt(peer->value) : std::nullopt;
  };
  const auto sizes = [](const Cut& cut) {
    return cut.sizes.empty() ? at::OptionalSymIntArrayRef() : c10::SymIntArrayRef(cut.sizes);
  };
  call.check_op();
  const at::AutoDispatchBelowADInplaceOrView unseen_by_autograd;
  return op.call(group.name(), group.expected_rank(), group.expected_size(), call.spec->name, x,
                 to_string(call.op), named(call.src, true), named(call.src, false),
                 named(call.dst, true), named(call.dst, false), call.split.dim, sizes(call.split),
                 call.join.dim, sizes(call.join), call.batch_dims, call.batching,
                 group.shard_set());
}

Tensor with_graph_derivatives(const FunctionalCall& call, const Tensor& x,
                              const ProcessGroup& group) {
  return with_derivatives(call, x, group, move_or_record);
}

/// The two ranks, if given, must be one member's. `members` are as in `with_members`.
void expect(std::string_view name, int64_t rank, int64_t size, MaybeInt group_rank,
            MaybeInt global_rank, at::OptionalIntArrayRef members) {
  with_handle(name, rank, size, /*shard_set=*/0, [&](const ProcessGroup& handle) {
    const bool has_members = members && handle.name() == name;  // Unless it has been renamed.
    const auto group = Frontend::current().get(
        has_members ? handle.with_members({members->begin(), members->end()}) : handle);
    if (group_rank && global_rank) group->check_member(*group_rank, *global_rank);
  });
}

TORCH_LIBRARY_FRAGMENT(dist_c10d_graph, library) {
  define_op<expect>(library, "expect",
                    {"group", "rank", "size", "group_rank", "global_rank", "members"},
                    {c10::IValue()});
  define_op<kernel<move_now>>(
      library, "functional",
      {"group", "rank", "size", "name", "x", "op", "src", "group_src", "dst", "group_dst",
       "split_dim", "split_sizes", "join_dim", "join_sizes", "batch_dims", "batching", "shard_set"},
      {0});
  library.impl("functional", torch::dispatch(DispatchKey::Meta, kernel<shape_only>));
  for (const auto key :
       {DispatchKey::Autograd, DispatchKey::FuncTorchBatched, DispatchKey::Batched})
    library.impl("functional", torch::dispatch(key, kernel<with_graph_derivatives>));
}

}  // namespace
}  // namespace dist_c10d
