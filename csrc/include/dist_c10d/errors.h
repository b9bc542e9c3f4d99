#pragma once

#include <c10/util/Exception.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <sstream>
#include <string>
#include <string_view>

#include "dist_c10d/export.h"

namespace dist_c10d {

enum class ErrorKind : uint8_t {
  // Found locally, before any tensor data moves. The group stays usable.
  InvalidArgument,
  GroupNotFound,
  WrongShard,
  Unavailable,
  // These fail the group.
  Mismatch,
  PeerLost,
  Timeout,
  Aborted,
  // Rendezvous or the store failed.
  StoreError,
};

DIST_C10D_API std::string_view to_string(ErrorKind kind);

/// The base of our errors. `what()` starts with "[dist_c10d:<kind>] ", because the text is all
/// that TorchScript keeps of an exception.
class DIST_C10D_API Error : public c10::DistError {
 public:
  Error(ErrorKind kind, std::string detail);

  ErrorKind kind() const { return kind_; }
  /// The message without its kind.
  const std::string& detail() const { return detail_; }

 private:
  ErrorKind kind_;
  std::string detail_;
};

/// What `write` puts in a stream. Numbers ignore the program's locale, since files, addresses and
/// other members read them.
[[gnu::noinline]] inline std::string written_by(c10::function_ref<void(std::ostream&)> write) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  write(text);
  return std::move(text).str();
}

/// Joins the parts as an output stream would.
template <class... Parts>
std::string concat(const Parts&... parts) {
  return written_by([&](std::ostream& text) { (text << ... << parts); });
}

template <ErrorKind Kind>
class DIST_C10D_API ErrorOf : public Error {
 public:
  template <class... Parts>
  [[gnu::cold, gnu::noinline]] explicit ErrorOf(const Parts&... parts)
      : Error(Kind, concat(parts...)) {}
};

using InvalidArgument = ErrorOf<ErrorKind::InvalidArgument>;
using GroupNotFound = ErrorOf<ErrorKind::GroupNotFound>;
using WrongShard = ErrorOf<ErrorKind::WrongShard>;
using Unavailable = ErrorOf<ErrorKind::Unavailable>;
using Mismatch = ErrorOf<ErrorKind::Mismatch>;
using PeerLost = ErrorOf<ErrorKind::PeerLost>;
using Timeout = ErrorOf<ErrorKind::Timeout>;
using Aborted = ErrorOf<ErrorKind::Aborted>;
using StoreError = ErrorOf<ErrorKind::StoreError>;

/// The exception's text, without the stack trace that libtorch appends.
DIST_C10D_API std::string message_of(const std::exception& error);

/// A user's text as messages show it: in double quotes, with control characters escaped, which also
/// makes it a JSON string.
DIST_C10D_API std::string quote(std::string_view text);

/// Throws the exception type that belongs to `kind`.
[[noreturn]] DIST_C10D_API void throw_error(ErrorKind kind, const std::string& detail);

}  // namespace dist_c10d
