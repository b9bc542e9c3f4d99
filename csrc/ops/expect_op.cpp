// `dist_c10d_graph::expect`: checks the ranks and the size that a graph has made constants of.
#include "frontend/frontend.h"
#include "ops/define.h"

namespace dist_c10d {
namespace {

/// The last two, if given, must be one member's.
void expect(std::string_view name, int64_t rank, int64_t size, MaybeInt group_rank,
            MaybeInt global_rank) {
  with_handle(name, rank, size, /*shard_set=*/0, [&](const ProcessGroup& handle) {
    const auto group = Frontend::current().get(handle);
    if (group_rank && global_rank) group->check_member(*group_rank, *global_rank);
  });
}

TORCH_LIBRARY_FRAGMENT(dist_c10d_graph, library) {
  define_op<expect>(library, "expect", {"group", "rank", "size", "group_rank", "global_rank"});
}

}  // namespace
}  // namespace dist_c10d
