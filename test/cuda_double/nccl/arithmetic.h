#pragma once

#include <optional>

#include "nccl/communicator.h"

namespace cuda_double {

size_t width_of(ncclDataType_t type);

struct Reduction {
  ncclDataType_t type;
  ncclRedOp_t op;
  /// Of this member.
  std::optional<Premultiplier> premultiplier;

  /// This member's input, scaled as the op asks.
  std::vector<std::byte> contribution(std::span<const std::byte> input, int members) const;
  /// `parts` has one for each member, end to end. Like NCCL, this keeps to no rank order, and
  /// rounds at each step.
  void combine(std::span<const std::byte> parts, std::span<std::byte> result) const;
};

}  // namespace cuda_double
