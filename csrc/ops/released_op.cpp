// `dist_c10d_traced::call`, which programs that 0.2.0 exported hold for a functional call on a bare
// name. No new graph has it. Its schema is in python/dist_c10d/_released_ops.py.
#include "ops/define.h"
#include "ops/functional_op.h"

namespace dist_c10d {
namespace {

/// `rank` and `size` are those of the group at export, whether or not the call depends on them.
at::Tensor released_call(const at::Tensor& x, std::string_view name, std::string_view group,
                         int64_t rank, int64_t size, std::string_view op, int64_t root,
                         int64_t split_dim, c10::SymIntArrayRef split_sizes, int64_t join_dim,
                         c10::SymIntArrayRef join_sizes, int64_t global_root) {
  const FunctionalCall call{.kind = functional_kind_named(name),
                            .op = parse_reduce_op(op),
                            .src = global_root >= 0 ? Rank(global_root) : group_rank(root),
                            .split = {split_dim, Parts(split_sizes)},
                            .join = {join_dim, Parts(join_sizes)}};
  const bool needs_size = call.traits().split != nullptr || call.traits().join != nullptr;
  const bool needs_rank = !split_sizes.empty() || !join_sizes.empty();
  return with_graph_derivatives(
      call, x, {std::string(group), needs_rank ? rank : -1, needs_size ? size : -1});
}

TORCH_LIBRARY_IMPL(dist_c10d_traced, CompositeImplicitAutograd, library) {
  library.impl("call", released_call);
}

}  // namespace
}  // namespace dist_c10d
