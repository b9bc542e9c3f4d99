#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/printable.h"
#include "dist_c10d/errors.h"
#include "dist_c10d/types.h"

namespace dist_c10d {

std::string_view trim(std::string_view text);
std::string lowercase(std::string_view text);
/// Ascending ranks, as in "0, 1, 4-9". It names the first few runs, and counts the rest.
std::string describe_ranks(const std::vector<int>& ranks);
/// "rank 3" or "ranks 0, 4-9", in whatever order they come.
std::string name_ranks(std::vector<int> ranks);
std::string hex(uint64_t value);
/// One part more than there are separators.
std::vector<std::string_view> split(std::string_view text, char separator);
/// A whole decimal number, with or without white space around it.
std::optional<int64_t> parse_integer(std::string_view text);

/// One of our errors, from the text that TorchScript or a package has kept of it.
std::optional<Error> find_error_in(std::string_view text);

/// An environment variable, trimmed. An empty one counts as unset.
std::optional<std::string> environment(const char* name);
/// One that must be 0 or 1, if it is set.
std::optional<bool> environment_switch(const char* name);

/// Refuses what a later release has saved.
void check_format(const std::string& what, int64_t format, int64_t newest);

template <class Range>
std::string join(const Range& items, std::string_view separator = ", ") {
  std::string text;
  for (const auto& item : items) text += concat(separator, item);
  return text.erase(0, separator.size());
}

}  // namespace dist_c10d
