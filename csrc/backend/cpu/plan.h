// Planners turn a collective into steps. They move nothing, so they can be tested and their bytes
// counted for any number of members.
#pragma once

#include <vector>

#include "backend/backend.h"
#include "transport/transport.h"

namespace dist_c10d {

/// An exchange, then arithmetic on what came, and then perhaps another exchange.
struct Step {
  enum class Arithmetic : uint8_t {
    None,
    /// Combines the first exchange's parcels, in rank order, into `result`.
    Reduce,
    /// Adds `term` to `partial`, which has the terms of the ranks before this one.
    Accumulate,
    /// The same, and then makes the `result` of that.
    Conclude,
  };

  Exchange first;
  Arithmetic arithmetic = Arithmetic::None;
  ConstBytes term;
  Bytes partial;
  Bytes result;
  /// It is left out if it has no parcels.
  Exchange second;

  /// For what has no place in the caller's tensors.
  Bytes scratch(size_t size) {
    if (memory.size() < size) memory.resize(size);
    return {memory.data(), size};
  }
  std::vector<std::byte> memory;
};

/// One member's role in a collective, which is all that a planner knows.
struct Role {
  Role(const Collective& call, int rank, const Transport::Traits& transport);

  int size() const { return static_cast<int>(call.sends.size()); }

  const Collective& call;
  int rank;
  const Transport::Traits& transport;
  /// Each member takes on a slice of the tensor.
  bool is_sliced;
  /// How much of each block goes with the opening, and with each later step.
  size_t head;
  size_t piece;
};

/// Steps that begin and end in order. A collective's pipelines run side by side.
struct Pipeline {
  /// Describes the step with this number. `step` may hold an earlier one.
  using Planner = void (*)(const Role& role, int origin, size_t number, Step& step);

  Planner plan = nullptr;
  size_t steps = 0;
  /// How many of them may be under way at once.
  size_t window = 1;
  /// The member whose block it carries, for a planner that needs to know.
  int origin = 0;
};

/// The first step of the first pipeline. Its first exchange is the opening, so it must not depend
/// on what the other members passed. It is all of a small call.
void plan_opening(const Role& role, Step& step);

/// The whole call, once the members agree. `longest` is the most that any of them sends to one.
void plan_pipelines(const Role& role, size_t longest, std::vector<Pipeline>& pipelines);

}  // namespace dist_c10d
