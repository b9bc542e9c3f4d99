#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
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

/// GCC 12 makes a slow loop of `std::ranges::copy`, and `memcpy` takes no null pointer.
inline void copy_bytes(ConstBytes from, std::byte* to) {
  if (!from.empty() && from.data() != to) std::memcpy(to, from.data(), from.size());
}

/// Asks for the lines after the first all at once, before the processor sees that they are wanted.
inline void prefetch_start(ConstBytes bytes) {
  const size_t end = std::min<size_t>(bytes.size(), 4096);
  for (size_t offset = kCacheLine; offset < end; offset += kCacheLine) {
    __builtin_prefetch(bytes.data() + offset);
  }
}

template <class T>
Bytes bytes_of(T& object) {
  return std::as_writable_bytes(std::span(&object, 1));
}

}  // namespace dist_c10d
