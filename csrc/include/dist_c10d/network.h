#pragma once

#include <string>

#include "dist_c10d/export.h"

namespace dist_c10d {

/// Says which network this process would have "auto" use between hosts, and why.
DIST_C10D_API std::string describe_network();

/// UCX's version, and a line for each of its settings that the library has a view on. Empty if UCX
/// cannot be loaded.
DIST_C10D_API std::string describe_ucx_settings();

}  // namespace dist_c10d
