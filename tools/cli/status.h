#pragma once

#include "cli/command_line.h"

namespace dist_c10d::cli {

/// dist-c10d status. The other side is csrc/membership/status.h.
int status(const Arguments& arguments);

}  // namespace dist_c10d::cli
