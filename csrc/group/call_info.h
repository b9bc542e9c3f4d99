#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

#include <optional>
#include <string>

#include "base/text.h"
#include "dist_c10d/types.h"

namespace dist_c10d {

/// What is known of a call apart from its tensors.
struct CallInfo {
  const char* name = "";
  /// Its place among the group's collectives; 0 for a message.
  int64_t number = 0;
  int64_t bytes = 0;
  Duration timeout{};
  /// The global rank of the root, or of a message's other end.
  int root = -1;
  c10::Device device = c10::kCPU;
  c10::ScalarType dtype = c10::ScalarType::Undefined;
  std::optional<ReduceOp> op;

  /// How its errors begin: `all_reduce #41 on "tp": `.
  std::string error_prefix(const std::string& group) const {
    return name + (number == 0 ? "" : " #" + std::to_string(number)) + " on " + quote(group) + ": ";
  }
};

}  // namespace dist_c10d
