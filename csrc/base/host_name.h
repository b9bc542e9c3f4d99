#pragma once

#include <string>

namespace dist_c10d {

/// Why no name service could ever resolve it, or an empty string.
std::string why_not_a_host(const std::string& text);

}  // namespace dist_c10d
