#pragma once

#include <cstddef>
#include <cstdint>

#include "base/timing.h"

namespace dist_c10d {

/// In place of a member's rank.
inline constexpr int kAnyPeer = -1;

inline constexpr int64_t kMaxWorldSize = 65536;
inline constexpr int kMaxShmSize = 512;
inline constexpr size_t kMaxNameBytes = 255;
inline constexpr size_t kMaxStoreKeyBytes = 4096;
// libtorch's TCPStore drops a connection that sends more than 8 MiB at once.
inline constexpr size_t kMaxStoreValueBytes = size_t{7} << 20;
// Likewise for a key of more than 8 KiB, to which it may add prefixes of its own.
inline constexpr size_t kMaxTcpStoreKeyBytes = 7680;

}  // namespace dist_c10d
