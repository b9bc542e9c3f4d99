#pragma once

#include <optional>
#include <string>
#include <vector>

#include "group/recorder.h"

namespace dist_c10d {

struct GroupTrace {
  std::string name;
  uint64_t id = 0;
  int global_rank = 0;
  std::vector<int> global_ranks;
  std::optional<std::string> error;
  std::vector<CallRecord> calls;
};

/// Writes Chrome's trace format, with a process for each rank and a thread for each group. An
/// ordinary file appears whole or not at all; a symlink, device or FIFO is written through. Throws
/// `InvalidArgument` if it cannot be written.
void write_trace(const std::string& path, const std::vector<GroupTrace>& groups);

}  // namespace dist_c10d
