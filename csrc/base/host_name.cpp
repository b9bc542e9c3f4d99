#include "base/host_name.h"

#include <arpa/inet.h>

#include <algorithm>

#include "base/text.h"

namespace dist_c10d {

std::string why_not_a_host(const std::string& text) {
  constexpr size_t kLongestName = 254;
  const auto is_of_a_name = [](char c) {
    return (c >= 'a' && c <= 'z') || (c >= '0' && c <= '9') || c == '.' || c == '-' || c == '_';
  };
  if (text.empty()) return "it is empty";
  if (text.size() > kLongestName) return "it is too long";
  if (text.find_first_of(" \t\n,;") != text.npos) return "it lists several hosts";
  if (text.find("://") != text.npos) return "it is a URL";
  if (text.find(':') != text.npos) {
    in6_addr address{};
    const std::string without_zone = text.substr(0, text.find('%'));
    if (inet_pton(AF_INET6, without_zone.c_str(), &address) == 1) return "";
    return "only an IPv6 address has colons";
  }
  if (!std::ranges::all_of(lowercase(text), is_of_a_name))
    return "a name has only letters, digits, dots, hyphens and underscores";
  if (text.starts_with('.') || text.find("..") != text.npos) return "a part of it is empty";
  in_addr address{};
  if (text.find_first_not_of("0123456789.") == text.npos && inet_aton(text.c_str(), &address) == 0)
    return "its numbers make no IPv4 address";
  return "";
}

}  // namespace dist_c10d
