// Compiled and exported graphs find groups by name in c10d's registry, so ours are in it too.
#pragma once

#include <string>

namespace dist_c10d {

/// For a live group of the process's frontend. A name that c10d already has is left to its owner.
void publish_to_c10d(const std::string& name);
void withdraw_from_c10d(const std::string& name);

}  // namespace dist_c10d
