#include <c10/util/ScopeExit.h>

#include "calls/call.h"
#include "dist_c10d/embedding.h"
#include "frontend/frontend.h"

namespace dist_c10d {
namespace {

thread_local bool is_rehearsing = false;

}  // namespace

void embedding::rehearse(const std::function<void()>& calls) {
  const auto restore =
      c10::make_scope_exit([outer = std::exchange(is_rehearsing, true)] { is_rehearsing = outer; });
  calls();
}

bool is_rehearsed(const ProcessGroup& handle) {
  if (handle.expected_rank() < 0 || handle.expected_size() < 0 || !is_rehearsing) return false;
  const auto live = Frontend::current().resolve(handle.name());
  return !live || live->backend_name() == "null";
}

}  // namespace dist_c10d
