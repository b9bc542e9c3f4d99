// What the loaders do before and after torch's.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "dist_c10d/process_group.h"

namespace dist_c10d {

struct SavedFile {
  enum class Kind : uint8_t { TorchScript, ExportedProgram, Package, Other };

  Kind kind = Kind::Other;
  /// The handles in a `.pt2`. Those of a TorchScript model show only as it is loaded.
  std::vector<ProcessGroup> groups;

  /// Of a package.
  struct Compiled {
    /// Empty if it holds several, and none was chosen. `groups` then has the handles of all.
    std::string model_name;
    /// The C++ that AOTInductor wrote around the kernels.
    std::string source;
    bool has_ptx = false;
  } compiled;
};

/// Such as "an exported program".
DIST_C10D_API std::string_view to_string(SavedFile::Kind kind);

/// Verifies the file at the path `source`, or else `contents`, and says what it holds. Throws
/// `InvalidArgument` if it is missing, cut short or damaged.
DIST_C10D_API SavedFile examine(const std::string& source,
                                std::optional<std::string_view> contents = {},
                                const std::string& model_name = {});

/// The same with all its handles, for which it loads a TorchScript model. It needs no live group.
/// Like `load`, it is in the library that adds TorchScript to the core.
DIST_C10D_API SavedFile inspect(const std::string& path);

/// The handles under their new names, if they have any. Throws `GroupNotFound` or `WrongShard`
/// unless the live groups of those names are what they expect. With `creates`, or under
/// DIST_C10D_AUTO_INIT, it first calls `create_groups`.
DIST_C10D_API std::vector<ProcessGroup> bind_to_live_groups(
    std::vector<ProcessGroup> handles, const std::map<std::string, std::string>& renames,
    bool creates);

/// Runs `load`, and names the file in its errors. One that is not ours becomes `InvalidArgument`.
DIST_C10D_API void while_loading(const std::string& source, const std::function<void()>& load);

}  // namespace dist_c10d
