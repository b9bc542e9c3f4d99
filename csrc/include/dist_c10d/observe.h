// Seeing what a group did. `ProcessGroup::stats` has the totals.
#pragma once

#include <functional>

#include "dist_c10d/process_group.h"

namespace dist_c10d {

struct CompletedCall {
  std::string name;
  /// Collectives count from 1, alike on every member. Messages have 0.
  int64_t number = 0;
  /// The size of this member's inputs or of its outputs, whichever is larger.
  int64_t bytes = 0;
  std::chrono::nanoseconds duration{};
  std::optional<std::string> error;
};

using CompletionHook = std::function<void(const CompletedCall&)>;

/// Calls `hook` for each call that ends on the group, on the thread that ended it and before its
/// `wait` returns. A hook must not use the group; its exceptions become warnings. It follows the
/// group through `rebuild` and `shrink`. Returns a function that removes it.
DIST_C10D_API std::function<void()> on_completion(const ProcessGroup& group, CompletionHook hook);

/// Writes the recent calls of every live group as JSON that Perfetto opens. If DIST_C10D_TRACE_DIR
/// names a folder, a group that fails writes such a file there by itself.
DIST_C10D_API void dump_trace(const std::string& path);

}  // namespace dist_c10d
