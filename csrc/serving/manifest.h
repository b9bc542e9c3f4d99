#pragma once

#include <filesystem>
#include <map>

#include "dist_c10d/process_group.h"

namespace dist_c10d {

/// What a set's manifest.json says. docs/saved-files.md has the format.
struct Manifest {
  struct Entry {
    std::filesystem::path file;
    std::vector<ProcessGroup> groups;
  };

  /// Throws `InvalidArgument`.
  static Manifest read(const std::string& folder);
  int size() const { return static_cast<int>(shards.size()); }

  std::filesystem::path folder;
  int64_t id = 0;
  bool has_state = true;
  bool is_for_gpus = false;
  std::map<std::string, std::string> metadata;
  /// By rank.
  std::vector<Entry> shards;
};

}  // namespace dist_c10d
