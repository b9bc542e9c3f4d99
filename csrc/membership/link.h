#pragma once

#include <list>
#include <optional>
#include <string>
#include <string_view>

#include "base/socket.h"

namespace dist_c10d {

/// A connection between two processes that carries short frames, each with its length in front.
class Link {
 public:
  enum class State : uint8_t { Open, Closed, Silent };

  Link() = default;
  explicit Link(Descriptor socket) : socket_(std::move(socket)) {}

  /// Never blocks: what the socket cannot take waits for `flush`. A Unix socket can pass a
  /// descriptor along.
  void send(std::string_view frame, int attachment = -1);
  /// Returns whether all has gone out.
  bool flush();
  /// The next frame, if all of it has come. An absurd length closes the link.
  std::optional<std::string> try_receive();
  /// The descriptor that came last.
  Descriptor take_attachment() { return std::move(attachment_); }

  /// As of the last attempt to receive.
  State state() const { return state_; }
  const Descriptor& socket() const { return socket_; }

 private:
  struct Outgoing {
    std::string bytes;
    Descriptor attachment;
  };

  /// Reads until `incoming_` has `size` bytes, and no further, so that a descriptor comes with
  /// its own frame.
  bool fill(size_t size);

  Descriptor socket_;
  Descriptor attachment_;
  State state_ = State::Open;
  std::string incoming_;
  std::list<Outgoing> outgoing_;
};

}  // namespace dist_c10d
