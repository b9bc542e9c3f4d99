// What the library would change in UCX's settings, and where the site has chosen for itself.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace dist_c10d {

inline constexpr std::string_view kTcpPrefix = "TCP_";
/// The one setting that belongs to the whole process.
inline constexpr std::string_view kLogLevel = "LOG_LEVEL";

struct Setting {
  /// Without "UCX_".
  std::string name;
  std::string value;
  /// "the environment" or the path of a ucx.conf, if `value` must not be applied.
  std::string overridden_by;
};

/// For TCP on the interface that has the numeric address `host`. Throws `std::runtime_error`.
std::vector<Setting> choose_settings(const std::string& host);
std::string describe_settings(const std::string& host);

}  // namespace dist_c10d
