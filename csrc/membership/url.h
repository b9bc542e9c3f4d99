#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace dist_c10d {

/// An `init_method`: "env://", "tcp://host:port" or "file:///path", each with an optional query
/// "?rank=0&world_size=2".
struct InitUrl {
  enum class Scheme : uint8_t { Env, Tcp, File };

  Scheme scheme = Scheme::Env;
  std::string host;
  int port = -1;
  std::string path;
  std::optional<int64_t> rank;
  std::optional<int64_t> world_size;

  /// Throws `InvalidArgument`. An empty text means "env://".
  static InitUrl parse(std::string_view text, const char* what = "init_method");
};

}  // namespace dist_c10d
