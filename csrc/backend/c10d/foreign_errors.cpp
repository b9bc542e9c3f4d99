#include "backend/c10d/foreign_errors.h"

#include <algorithm>

#include "base/text.h"
#include "dist_c10d/errors.h"

namespace dist_c10d {
namespace {

ErrorKind guess_kind(const std::string& message) {
  const std::string text = lowercase(message);
  const auto mentions = [&](std::initializer_list<const char*> words) {
    return std::ranges::any_of(words, [&](const char* w) { return text.find(w) != text.npos; });
  };
  if (mentions({"not support", "unsupported", "not implemented", "notimplemented",
                "cannot use reduceop", "no backend type associated"})) {
    return ErrorKind::Unavailable;
  }
  if (mentions({"timed out", "timeout"})) return ErrorKind::Timeout;
  if (mentions({"by peer", "remote process", "remoteerror"})) return ErrorKind::PeerLost;
  return ErrorKind::Aborted;
}

}  // namespace

void throw_foreign_error(const std::exception& error) {
  const std::string message = message_of(error);
  throw_error(guess_kind(message), "the backend reports: " + message);
}

}  // namespace dist_c10d
