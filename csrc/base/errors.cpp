#include "dist_c10d/errors.h"

#include <array>

#include "base/text.h"

namespace dist_c10d {

std::string_view to_string(ErrorKind kind) {
  constexpr std::array<std::string_view, 9> kNames = {
      "InvalidArgument", "GroupNotFound", "WrongShard", "Unavailable", "Mismatch",
      "PeerLost",        "Timeout",       "Aborted",    "StoreError"};
  return kNames.at(static_cast<size_t>(kind));
}

Error::Error(ErrorKind kind, std::string detail)
    : c10::DistError(c10::str("[dist_c10d:", to_string(kind), "] ", printable(detail, "\n\t")),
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

}  // namespace dist_c10d
