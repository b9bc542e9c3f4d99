#pragma once

#include "cli/command_line.h"

namespace dist_c10d::cli {

/// Whether it is a Python file that the system cannot run by itself.
bool needs_python(const std::string& program);

/// PYTHON_EXEC, as with torchrun; else the Python of the environment that this program is installed
/// in; else the one on the path.
std::string find_python();

}  // namespace dist_c10d::cli
