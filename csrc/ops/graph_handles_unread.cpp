// Takes the place of graph_handles.cpp in a build that has no JSON parser.
#include "ops/graph_handles.h"

namespace dist_c10d {

std::vector<ProcessGroup> handles_in_graph(std::string_view /*json*/) {
  TORCH_WARN_ONCE(
      "dist_c10d was built without nlohmann_json, so a .pt2 file's groups are checked only when it "
      "runs");
  return {};
}

}  // namespace dist_c10d
