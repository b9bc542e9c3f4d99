// Memory for the tensors that calls make. The system would give a large one fresh pages, and the
// faults on those take several times as long as the call. So the last few freed are used again.
#pragma once

#include <cstddef>

namespace dist_c10d::block_pool {

inline constexpr size_t kMostBlocksKept = 16;
inline constexpr size_t kMostBytesKept = size_t{256} << 20;

/// Aligned as torch's tensors are, since kernels may round differently at another alignment.
void* take(size_t bytes);
/// Any thread may call it, at any time.
void give_back(void* data);
/// Frees what it has kept.
void clear();
size_t bytes_kept();

}  // namespace dist_c10d::block_pool
