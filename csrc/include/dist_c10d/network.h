#pragma once

#include <string>

#include "dist_c10d/export.h"

namespace dist_c10d {

/// Says which network this process would have "auto" use between hosts, and why.
DIST_C10D_API std::string describe_network();

}  // namespace dist_c10d
