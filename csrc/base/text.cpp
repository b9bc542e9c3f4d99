#include "base/text.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <iomanip>

namespace dist_c10d {

std::string_view trim(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  const size_t first = text.find_first_not_of(kSpace);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(kSpace) - first + 1);
}

std::string lowercase(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return lower;
}

std::string quote(std::string_view text) {
  std::ostringstream quoted;
  quoted << std::quoted(text);
  return printable(quoted.str());
}

std::string describe_ranks(const std::vector<int>& ranks) {
  constexpr size_t kMostRuns = 16;
  std::vector<std::string> runs;
  size_t first = 0;
  for (size_t last = 0; first < ranks.size() && runs.size() < kMostRuns; last = first = last + 1) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    if (last == first + 1) last = first;  // Two are no shorter as a range.
    runs.push_back(last == first ? std::to_string(ranks[first])
                                 : fmt::format("{}-{}", ranks[first], ranks[last]));
  }
  const size_t rest = ranks.size() - first;
  return join(runs) + (rest == 0 ? "" : fmt::format(" and {} more", rest));
}

std::string name_ranks(std::vector<int> ranks) {
  std::ranges::sort(ranks);
  return (ranks.size() == 1 ? "rank " : "ranks ") + describe_ranks(ranks);
}

std::string expand_home(const std::string& path) {
  if (path != "~" && !path.starts_with("~/")) return path;
  const auto home = environment("HOME");
  if (!home) throw InvalidArgument("the path ", quote(path), " starts with ~, but HOME is not set");
  return *home + path.substr(1);
}

std::string hex(uint64_t value) { return fmt::format("{:016x}", value); }

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts = c10::split(text, separator);
  if (text.empty() || text.ends_with(separator)) parts.emplace_back();
  return parts;
}

std::optional<int64_t> parse_integer(std::string_view text) {
  text = trim(text);
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end()) return std::nullopt;
  return value;
}

std::optional<Error> find_error_in(std::string_view text) {
  std::optional<Error> outermost;
  size_t first = text.npos;
  for (uint8_t i = 0; i <= static_cast<uint8_t>(ErrorKind::StoreError); ++i) {
    const auto kind = static_cast<ErrorKind>(i);
    const std::string mark = concat("[dist_c10d:", to_string(kind), "] ");
    if (text.find(mark) >= first) continue;
    first = text.find(mark);
    outermost.emplace(kind, std::string(split(text.substr(first + mark.size()), '\n').front()));
  }
  return outermost;
}

std::optional<std::string> environment(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || trim(value).empty()) return std::nullopt;
  return std::string(trim(value));
}

std::optional<bool> environment_switch(const char* name) {
  const auto value = environment(name);
  if (value && value != "0" && value != "1")
    throw InvalidArgument(name, " must be 0 or 1, not ", quote(*value));
  return value ? std::optional(value == "1") : std::nullopt;
}

void check_format(const std::string& what, int64_t format, int64_t newest) {
  if (format <= newest) return;
  throw InvalidArgument(what, " was saved in format ", format, " by a newer dist_c10d; version ",
                        version(), " reads up to format ", newest, ", so upgrade it");
}

std::string message_of(const std::exception& error) {
  const auto* torch_error = dynamic_cast<const c10::Error*>(&error);
  return std::string(trim(torch_error ? torch_error->what_without_backtrace() : error.what()));
}

}  // namespace dist_c10d
