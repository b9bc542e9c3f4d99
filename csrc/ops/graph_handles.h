#pragma once

#include <string_view>

#include "dist_c10d/process_group.h"

namespace dist_c10d {

/// The handle of each of our ops in a graph that torch has saved as JSON.
std::vector<ProcessGroup> handles_in_graph(std::string_view json);

}  // namespace dist_c10d
