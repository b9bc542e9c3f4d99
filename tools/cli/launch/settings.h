// The command line of dist-c10d launch, which is torchrun's as far as it can be.
#pragma once

#include "cli/command_line.h"

namespace dist_c10d::cli {

struct LaunchSettings {
  /// As it is to be executed.
  Arguments command;
  int ranks = 0;
  int nodes = 1;
  int node_rank = 0;
  std::string master = "127.0.0.1";
  /// 0 if it is left to the launcher.
  int port = 0;
  std::string run_id;
  std::string role = "default";
  int max_restarts = 0;
  double grace = 3;
  bool divide_cores = true;
  bool label = true;
  bool preload = false;
};

/// Throws `UsageError`.
LaunchSettings parse_launch_settings(const Arguments& arguments);

}  // namespace dist_c10d::cli
