#pragma once

#include "cli/command_line.h"

namespace dist_c10d::cli {

/// dist-c10d launch. Returns the status of the first rank that failed, or 0.
int launch(const Arguments& arguments);

}  // namespace dist_c10d::cli
