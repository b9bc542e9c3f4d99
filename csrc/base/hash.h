#pragma once

#include <cstdint>

namespace dist_c10d {

/// Folds `value` into `seed`. Members compare the results, so unlike `std::hash` it must be the
/// same in every build.
constexpr uint64_t mix(uint64_t seed, uint64_t value) {
  uint64_t x = (seed + value + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ (x >> 31)) * 0xd6e8feb86659fd93;
  return x ^ (x >> 29);
}

template <class Range>
constexpr uint64_t digest(const Range& values) {
  uint64_t result = 0;
  for (const auto value : values) result = mix(result, static_cast<uint64_t>(value));
  return result;
}

}  // namespace dist_c10d
