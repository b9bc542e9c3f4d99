// AMD's cores are slow to write again the lines that they wrote last and that another core has read
// since: under 2 GB/s between cores that share no cache. By way of memory is four times as fast.
#pragma once

#include "base/bytes.h"

namespace dist_c10d {

/// The size from which such a write should be a `copy_uncached`. On other processors, never.
size_t least_uncached_bytes();

/// Copies without keeping `to` in this core's cache. A later release store covers it, as any copy.
void copy_uncached(ConstBytes from, std::byte* to);

}  // namespace dist_c10d
