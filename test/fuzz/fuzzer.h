// libFuzzer's entry point. Each program includes this once, and defines `check`.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string_view>

namespace dist_c10d::fuzz {

/// Any exception that leaves it is a finding.
void check(std::string_view input);

inline void require(bool holds, const char* property) {
  if (!holds) throw std::logic_error(property);
}

/// Removes the first byte, so that the input can make a choice. 0 if there is none.
inline uint8_t take_byte(std::string_view& input) {
  if (input.empty()) return 0;
  const auto byte = static_cast<uint8_t>(input.front());
  input.remove_prefix(1);
  return byte;
}

}  // namespace dist_c10d::fuzz

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  dist_c10d::fuzz::check({reinterpret_cast<const char*>(data), size});
  return 0;
}
