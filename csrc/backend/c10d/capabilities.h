#pragma once

namespace dist_c10d {

/// What a c10d backend can do. The defaults ask only for its oldest and plainest methods, and leave
/// it to say for itself what it lacks.
struct Capabilities {
  /// It takes only GPU tensors, and launches its calls on the current stream.
  bool streams = false;
  bool tags = true;
  bool any_source = true;
  bool bitwise_ops = true;
  bool premultiplied_sums = false;
  /// It has `startCoalescing` for messages, and the coalesced forms of collectives.
  bool coalescing = false;
  /// It gathers into one tensor, and scatters a reduction from one.
  bool whole_tensors = false;
  /// Its lists may hold tensors of unequal sizes, in an all-to-all too.
  bool uneven_lists = false;
  /// Its `reduce` writes only on the root. Gloo uses the others' tensors as scratch space.
  bool read_only_inputs = false;
};

}  // namespace dist_c10d
