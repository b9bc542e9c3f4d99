// How the two ends of a new link prove to each other that they are the members in the roster.
//
// Each has put a fresh nonce there, as its challenge. The caller's greeting and the listener's
// answer sign both nonces with the meeting's secret. So neither is of use in another meeting,
// between other members, or in the other direction.
#pragma once

#include "base/descriptor.h"
#include "membership/roster.h"

namespace dist_c10d {

/// What the member `from` says first to `to`.
std::string make_greeting(const Roster& roster, int from, int to);
/// The member that has made this greeting for `to`, if one has.
std::optional<int> verify_greeting(const Roster& roster, std::string_view greeting, int to);

/// A connection whose other end has yet to prove who it is. No more than a greeting is read from
/// it.
class Handshake {
 public:
  Handshake(Descriptor socket, const Roster& roster, int rank)
      : socket_(std::move(socket)), roster_(&roster), rank_(rank) {}

  void greet(int peer) const;
  /// Never blocks. Returns whether the other end has said all that it will.
  bool listen();
  /// After that, the member that it has proved to be.
  std::optional<int> peer() const { return verify_greeting(*roster_, heard_, rank_); }
  bool has_heard_anything() const { return !heard_.empty(); }

  const Descriptor& socket() const { return socket_; }
  Descriptor release() { return std::move(socket_); }

 private:
  Descriptor socket_;
  const Roster* roster_;
  int rank_;
  std::string heard_;
};

}  // namespace dist_c10d
