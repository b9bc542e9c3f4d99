// Where the members of a live group are, and what they tell each other over their links.
#pragma once

#include <atomic>

#include "base/limits.h"
#include "base/waiting.h"
#include "base/wire.h"

namespace dist_c10d {

/// Why a group failed.
struct Cause {
  ErrorKind kind = ErrorKind::Aborted;
  std::string detail;
  /// Global ranks.
  std::vector<int> culprits;
  /// The culprit finished the collectives up to this number, so each member may finish them too.
  int64_t after_collective = 0;

  /// As its exception would have it.
  std::string text(const std::string& prefix = "") const {
    return message_of(Error(kind, prefix + detail));
  }

  static void fields(auto& self, auto& visit) {
    visit(self.kind, self.detail, self.culprits, self.after_collective);
  }
};

/// What a call is waiting for: the other members in a collective, or one end of a message.
struct Awaited {
  int64_t collective = 0;  ///< Its number; 0 for a message.
  int peer = kAnyPeer;
};

/// How far this member has come in its collectives. Calls write it without a lock.
struct Position {
  std::atomic<int64_t> reached = 0;
  std::atomic<int64_t> finished = 0;
  /// That of the one in progress.
  std::atomic<Duration> timeout;
};

/// Messages on GPU streams, between this member and one other.
struct MessageCounts {
  int64_t sent = 0;
  int64_t received = 0;

  static void fields(auto& self, auto& visit) { visit(self.sent, self.received); }
};

/// One of a member's calls, as `dist-c10d status` shows it.
struct CallState {
  /// Such as "in all_reduce #41 for 12.3 s".
  std::string text;
  bool is_running = false;
  int64_t number = 0;  ///< 0 for a message.
  int root = -1;       ///< For a message, the global rank at its other end.

  static void fields(auto& self, auto& visit) {
    visit(self.text, self.is_running, self.number, self.root);
  }
};

struct Notice {
  enum class Type : uint8_t {
    Failure,    ///< The group has failed, for `cause`.
    Leaving,    ///< The sender will make no more calls, but has receives to wait for.
    Goodbye,    ///< The sender has left cleanly.
    Rejoining,  ///< A goodbye from one that is reconnecting the group. Another will follow.
    Withdrawn,  ///< A goodbye from one that has given up a reconnection, and wants no replacement.
    Ping,       ///< The sender has waited long, and wants to know who is missing.
    Pong,       ///< `cause` has the members that the sender cannot reach, if any.
    Refusal,    ///< The sender would not make the collective `refused`, for the reason in `text`.
    Launches,   ///< `text` says what the sender has launched on its GPU.
    Loss,       ///< The link to `lost` has ended: in silence, if `cause` is a timeout.
  };

  Type type = Type::Failure;
  /// The number of the last collective that the sender entered or, in a goodbye, finished.
  int64_t reached = 0;
  Cause cause;
  int64_t refused = 0;
  int lost = 0;
  std::string text;
  /// When it leaves: all that the sender has done, or will do, with the receiver.
  MessageCounts messages;
  /// In a pong: the sender's latest calls.
  std::vector<CallState> calls;

  /// Throws `StoreError` unless the frame is a well-formed notice.
  static Notice parse(std::string_view frame) {
    auto notice = decode<Notice>(frame);
    if (notice.type > Type::Loss || notice.cause.kind > ErrorKind::StoreError)
      throw StoreError("a notice of an unknown type");
    return notice;
  }
  bool is_goodbye() const {
    return type == Type::Goodbye || type == Type::Rejoining || type == Type::Withdrawn;
  }

  static void fields(auto& self, auto& visit) {
    visit(self.type, self.reached, self.cause, self.refused, self.lost, self.text, self.messages,
          self.calls);
  }
};

}  // namespace dist_c10d
