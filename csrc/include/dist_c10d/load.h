#pragma once

#include <torch/csrc/jit/api/module.h>

#include <map>
#include <optional>
#include <string>

#include "dist_c10d/saved_file.h"

namespace dist_c10d {

struct LoadOptions {
  /// Renames the model's groups: `{{"tp", "tp.1"}}`.
  std::map<std::string, std::string> groups;
  std::optional<c10::Device> device;
  /// Joins the job, and creates the groups that the file records.
  bool create_groups = false;
};

/// `torch::jit::load`, which also verifies the file's checksums, and checks every handle in the
/// model, frozen ones too, against the live groups. Throws `GroupNotFound`, `WrongShard` or, for a
/// bad file, `InvalidArgument`.
DIST_C10D_API torch::jit::Module load(const std::string& path, const LoadOptions& options = {});

/// What `load` does to the names that calls are given in place of handles: constants, a module's
/// attributes, and None for "world". The model must not have run.
DIST_C10D_API void rename_bare_groups(const torch::jit::Module& model,
                                      const std::map<std::string, std::string>& renames);

}  // namespace dist_c10d
