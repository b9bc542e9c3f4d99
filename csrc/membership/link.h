#pragma once

#include <list>
#include <optional>
#include <string>
#include <string_view>

#include "base/socket.h"

namespace dist_c10d {

/// One member of one group, as links know it.
struct ChannelId {
  /// The set of links that it uses. One link at most joins two sets.
  uint64_t link_set = 0;
  uint64_t number = 0;

  auto operator<=>(const ChannelId&) const = default;
  static void fields(auto& self, auto& visit) { visit(self.link_set, self.number); }
};

/// What a link carries, from one channel to another.
struct Packet {
  uint64_t to = 0;
  uint64_t from = 0;
  bool is_hang_up = false;
  /// Group ranks. A relay passes on a frame whose target is another member.
  int origin = 0;
  int target = 0;
  std::string frame;

  static void fields(auto& self, auto& visit) {
    visit(self.to, self.from, self.is_hang_up, self.origin, self.target, self.frame);
  }
};

/// Throws `StoreError`.
Descriptor listen_for_members(const Address& address);

/// A connection between two processes that carries short frames, each with its length in front.
class Link {
 public:
  enum class State : uint8_t { Open, Closed, Silent };

  explicit Link(Descriptor socket) : socket_(std::move(socket)) {}

  /// Never blocks: what the socket cannot take waits for `flush`. A Unix socket can pass a
  /// descriptor along.
  void send(std::string_view frame, int attachment = -1);
  /// Returns whether all has gone out.
  bool flush();
  /// The next frame, if all of it has come. A longer one closes the link. By default there is room
  /// for a network address of each member.
  std::optional<std::string> try_receive(size_t most_bytes = size_t{64} << 20);
  bool has_partial_frame() const { return !incoming_.empty(); }
  /// Discards what has come. Returns whether closing would now lose nothing that was sent.
  bool may_close();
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
