#include "dist_c10d/types.h"

#include <algorithm>
#include <array>

#include "base/text.h"
#include "dist_c10d/errors.h"

namespace dist_c10d {
namespace {

constexpr std::array<std::string_view, 8> kOpNames = {"sum", "avg",  "product", "min",
                                                      "max", "band", "bor",     "bxor"};

}  // namespace

std::string_view to_string(ReduceOp op) { return kOpNames.at(static_cast<size_t>(op)); }

ReduceOp parse_reduce_op(std::string_view name) {
  const auto* found = std::ranges::find(kOpNames, name);
  if (found == kOpNames.end()) found = std::ranges::find(kOpNames, lowercase(name));
  if (found == kOpNames.end()) {
    throw InvalidArgument("unknown op ", quote(name), "; the ops are ", join(kOpNames));
  }
  return static_cast<ReduceOp>(found - kOpNames.begin());
}

std::string_view version() { return DIST_C10D_VERSION; }
std::string_view torch_version() { return DIST_C10D_TORCH_VERSION; }

}  // namespace dist_c10d
