// Data-parallel training from C++.
#pragma once

#include "dist_c10d/process_group.h"

namespace dist_c10d {

struct BucketOptions {
  ProcessGroup group;
  /// Tensors travel together up to this size.
  int64_t bucket_bytes = int64_t{4} << 20;
};

/// Gives every member the values that `src` holds. Pass `module.parameters()`, and likewise
/// `module.buffers()`.
DIST_C10D_API void broadcast_parameters(const Tensors& parameters, Rank src = group_rank(0),
                                        const BucketOptions& options = {});

/// Replaces each parameter's gradient with its mean over the group; call it between `backward` and
/// the optimiser's step. A gradient that only some members have counts as zero on the others, and
/// one that none has stays undefined.
DIST_C10D_API void average_gradients(const Tensors& parameters, const BucketOptions& options = {});

}  // namespace dist_c10d
