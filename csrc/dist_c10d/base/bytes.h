#pragma once

#include <algorithm>
#include <cstddef>
#include <span>

namespace dist_c10d {

using Bytes = std::span<std::byte>;
using ConstBytes = std::span<const std::byte>;

inline constexpr size_t kCacheLine = 64;

constexpr size_t round_up(size_t value, size_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

/// Up to `most` bytes from `offset`; empty past the end.
template <class Byte>
std::span<Byte> clip(std::span<Byte> bytes, size_t offset, size_t most) {
  if (offset >= bytes.size()) return {};
  return bytes.subspan(offset, std::min(most, bytes.size() - offset));
}

template <class T>
Bytes bytes_of(T& object) {
  return std::as_writable_bytes(std::span(&object, 1));
}

}  // namespace dist_c10d
