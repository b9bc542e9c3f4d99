#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/socket.h"

namespace dist_c10d {

/// A connection between two members that carries short frames, each with its length in front.
class Link {
 public:
  enum class State : uint8_t { Open, Closed, Silent };

  Link() = default;
  explicit Link(Descriptor socket) : socket_(std::move(socket)) {}

  /// Never blocks: what the socket cannot take goes out with a later frame. A Unix socket can pass
  /// a descriptor along.
  void send(std::string_view frame, int attachment = -1);
  /// The next frame, if all of it has come. An absurd length closes the link.
  std::optional<std::string> try_receive();
  /// Nothing if the link ends or deadline runs out.
  std::optional<std::string> receive(const Deadline& deadline);
  /// The descriptor that came last.
  Descriptor take_attachment() { return std::move(attachment_); }

  /// As of the last attempt to receive.
  State state() const { return state_; }
  const Descriptor& socket() const { return socket_; }

 private:
  /// Reads until `incoming_` has `size` bytes, and no further, so that a frame which has not been
  /// asked for keeps the socket readable.
  bool fill(size_t size);

  Descriptor socket_;
  Descriptor attachment_;
  State state_ = State::Open;
  std::string incoming_;
  std::string outgoing_;
};

}  // namespace dist_c10d
