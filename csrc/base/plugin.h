#pragma once

#include <string_view>

namespace dist_c10d {

/// Loads libdist_c10d_NAME.so from beside this library, with `dlopen`'s `scope`. Throws
/// `Unavailable` if that fails, or if the build gave a reason for leaving it out.
void* load_plugin(const char* name, std::string_view left_out_because, int scope);

}  // namespace dist_c10d
