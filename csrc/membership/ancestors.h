// The processes that this one descends from, as far as /proc shows them.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace dist_c10d {

struct Ancestor {
  /// As they were when its program began.
  std::vector<std::string> arguments;
  std::vector<std::string> variables;

  /// As `environment` would have given it then.
  std::optional<std::string> variable(const std::string& name) const;
};

/// This process first. The list ends before one that may not be read.
std::vector<Ancestor> read_ancestors();

}  // namespace dist_c10d
