// What the members of a live group tell each other over their links.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "dist_c10d/errors.h"

namespace dist_c10d {

/// Why a group failed.
struct Cause {
  ErrorKind kind = ErrorKind::Aborted;
  std::string detail;
  /// Global ranks.
  std::vector<int> culprits;
  /// The culprit finished the collectives up to this number, so each member may finish them too.
  int64_t after_collective = 0;

  static void fields(auto& self, auto& visit) {
    visit(self.kind, self.detail, self.culprits, self.after_collective);
  }
};

/// Messages on GPU streams, between this member and one other.
struct MessageCounts {
  int64_t sent = 0;
  int64_t received = 0;

  static void fields(auto& self, auto& visit) { visit(self.sent, self.received); }
};

/// One of a member's calls, as `dist-c10d status` shows it.
struct CallState {
  std::string name;
  int64_t number = 0;  ///< 0 for a message.
  int root = -1;       ///< For a message, the global rank at its other end.
  bool is_running = false;
  bool has_failed = false;
  /// Since its start or, if it has ended, since then.
  int64_t age_ms = 0;

  static void fields(auto& self, auto& visit) {
    visit(self.name, self.number, self.root, self.is_running, self.has_failed, self.age_ms);
  }
};

struct Notice {
  enum class Type : uint8_t {
    Failure,      ///< The group has failed, for `cause`.
    Leaving,      ///< The sender will make no more calls, but has receives to wait for.
    Goodbye,      ///< The sender has left cleanly.
    Rejoining,    ///< A goodbye from one that is reconnecting the group. Another will follow.
    WhereAreYou,  ///< The sender has waited long, and wants to know who is missing.
    HereIAm,      ///< `cause` has the members that the sender cannot reach, if any.
    Refusal,      ///< The sender would not make the collective `refused`, for `cause`.
    Loss,         ///< The link to `lost` has ended: in silence, if `cause` is a timeout.
    Launches,     ///< `cause` has a frame for the group's launches on GPUs.
  };

  Type type = Type::Failure;
  /// The number of the last collective that the sender entered or, in a goodbye, finished.
  int64_t reached = 0;
  Cause cause;
  int64_t refused = 0;
  int lost = 0;
  /// When it leaves: all that the sender has done, or will do, with the receiver.
  MessageCounts messages;
  /// In an answer: the sender's latest calls.
  std::vector<CallState> calls;

  /// Throws `StoreError` unless the frame is a well-formed notice.
  static Notice parse(std::string_view frame);

  static void fields(auto& self, auto& visit) {
    visit(self.type, self.reached, self.cause, self.refused, self.lost, self.messages, self.calls);
  }
};

}  // namespace dist_c10d
