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

/// What came of an attempt to move a message whole, without waiting. Unless it is done, nothing has
/// changed.
enum class Attempt : uint8_t { Done, NotYet, Declined };

}  // namespace dist_c10d
