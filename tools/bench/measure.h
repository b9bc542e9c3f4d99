#pragma once

#include "bench/contender.h"

namespace dist_c10d::bench {

struct Measurement {
  /// The median over several batches of calls, each timed on its slowest rank.
  double seconds_per_call = 0;
  /// Elements of the output, on the rank that has the most.
  int64_t wrong = 0;
};

/// Warms up, times calls for about `seconds`, and then checks one. Every rank calls this.
std::optional<Measurement> measure(const Contender& contender, const Case& job, Placement placement,
                                   double seconds);

}  // namespace dist_c10d::bench
