#pragma once

#include <cstdint>
#include <exception>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "dist_c10d/errors.h"

namespace dist_c10d {

std::string_view trim(std::string_view text);
std::string lowercase(std::string_view text);
/// In double quotes, with control characters escaped, which also makes it a JSON string.
std::string quote(std::string_view text);
std::string hex(uint64_t value);
std::vector<std::string_view> split(std::string_view text, char separator);
/// A whole decimal number, with or without white space around it.
std::optional<int64_t> parse_integer(std::string_view text);

/// An environment variable, trimmed. An empty one counts as unset.
std::optional<std::string> environment(const char* name);

template <class Range>
std::string join(const Range& items, std::string_view separator = ", ") {
  std::ostringstream out;
  std::string_view lead;
  for (const auto& item : items) {
    out << lead << item;
    lead = separator;
  }
  return out.str();
}

}  // namespace dist_c10d
