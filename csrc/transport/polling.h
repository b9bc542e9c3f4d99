#pragma once

#include <cstdint>

namespace dist_c10d {

/// What is worth doing before going to sleep, when there is nothing to move.
enum class Polling : uint8_t {
  Spin,
  /// There are more members than cores, so spinning would only keep the awaited one from running.
  Yield,
  None,
};

}  // namespace dist_c10d
