#include "dist_c10d/types.h"

#include <algorithm>
#include <array>

#include "base/text.h"

namespace dist_c10d {
namespace {

constexpr std::array<std::string_view, 8> kOpNames = {"sum", "avg",  "product", "min",
                                                      "max", "band", "bor",     "bxor"};

}  // namespace

std::string_view to_string(ErrorKind kind) {
  constexpr std::array<std::string_view, 9> kNames = {
      "InvalidArgument", "GroupNotFound", "WrongShard", "Unavailable", "Mismatch",
      "PeerLost",        "Timeout",       "Aborted",    "StoreError"};
  return kNames.at(static_cast<size_t>(kind));
}

Error::Error(ErrorKind kind, std::string detail)
    : c10::DistError(concat("[dist_c10d:", to_string(kind), "] ", printable(detail, "\n\t")),
                     nullptr),
      kind_(kind),
      detail_(std::move(detail)) {}

void throw_error(ErrorKind kind, const std::string& detail) {
  switch (kind) {
    case ErrorKind::InvalidArgument: throw InvalidArgument(detail);
    case ErrorKind::GroupNotFound: throw GroupNotFound(detail);
    case ErrorKind::WrongShard: throw WrongShard(detail);
    case ErrorKind::Unavailable: throw Unavailable(detail);
    case ErrorKind::Mismatch: throw Mismatch(detail);
    case ErrorKind::PeerLost: throw PeerLost(detail);
    case ErrorKind::Timeout: throw Timeout(detail);
    case ErrorKind::Aborted: throw Aborted(detail);
    case ErrorKind::StoreError: break;
  }
  throw StoreError(detail);
}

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
