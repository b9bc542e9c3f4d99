#pragma once

#include "dist_c10d/functional.h"

namespace dist_c10d {

using Counts = c10::SmallVector<int64_t, 8>;

struct ExchangeCounts {
  Counts sent;
  Counts received;
  /// The same, as a tensor.
  at::Tensor received_tensor;
};

/// The first of an exchange's two collectives: checks `counts` against the input's number of rows,
/// and tells each member how many to expect.
ExchangeCounts exchange_counts(const at::Tensor& counts, int64_t rows, const ProcessGroup& group);

}  // namespace dist_c10d
