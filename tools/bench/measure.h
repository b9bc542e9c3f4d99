#pragma once

#include "bench/contender.h"

namespace dist_c10d::bench {

/// Checks one call. Returns how many elements of the output are wrong, on the rank that has the
/// most. Every rank calls this.
int64_t count_wrong(const Contender& contender, const Case& job, const Trial& trial);

/// Times batches of calls. Every rank makes one, and uses it alike.
class Timer {
 public:
  /// Warms up, and finds how many calls take about `seconds_per_batch`.
  Timer(const Contender& contender, const Case& job, const Trial& trial, bool touches,
        double seconds_per_batch);

  /// Brings the caches back to what they hold during a batch.
  void warm_up() const;
  /// That of one batch, on its slowest rank.
  double seconds_per_call() const;

 private:
  const Contender& contender_;
  const Trial& trial_;
  bool touches_;
  int64_t fewest_calls_;
  int64_t calls_ = fewest_calls_;
};

}  // namespace dist_c10d::bench
