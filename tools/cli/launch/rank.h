// Starting one rank, and finding whatever it starts in turn.
#pragma once

#include <sys/types.h>

#include <csignal>
#include <map>

#include "cli/command_line.h"
#include "cli/launch/descriptor.h"

namespace dist_c10d::cli {

struct RankPlan {
  int rank = 0;
  Arguments command;
  /// Set on top of the launcher's environment.
  std::map<std::string, std::string> variables;
  /// Empty leaves the affinity alone.
  std::vector<int> cpus;
  bool reads_input = false;
  /// Where these are closed, the rank writes to the launcher's streams.
  Descriptor output;
  Descriptor error;
};

/// Starts a child that dies with the caller, in this process group. If its command cannot be run,
/// it says so and exits as a shell would, with 127 or 126.
pid_t start_rank(const RankPlan& plan, pid_t process_group, const sigset_t& signal_mask);

/// Signals the caller's children, their children and so on.
void signal_descendants(int signal);

}  // namespace dist_c10d::cli
