#pragma once

#include <list>
#include <map>
#include <optional>

#include "backend/backend.h"
#include "transport/transport.h"

namespace dist_c10d {

inline Envelope envelope_of(const Message& message, Envelope::Kind kind = Envelope::Kind::Whole) {
  return {.tag = static_cast<int32_t>(message.tag),
          .dtype = static_cast<uint8_t>(message.dtype),
          .kind = kind,
          .needs_gradient = message.needs_gradient,
          .size = message.block.size()};
}

/// What a member has yet to send to one peer. A message goes whole, unless the peer may have no
/// room for it. It is then offered, and holds up no other while it waits to be accepted.
class Outbox {
 public:
  void add(Message& send) { unsent_.push(send); }
  /// An acceptance or a throttle, which goes before any message that has not begun.
  void add(const Envelope& notice) { replies_.push_back({notice}); }

  bool has_reply() const { return !replies_.empty(); }
  bool has_more() const { return current_ || !replies_.empty() || !unsent_.empty(); }
  /// Moves the next thing along, and returns whether it has gone. A send that thereby ends, well or
  /// badly, is put in `ended`.
  bool advance(Transport& transport, int peer, bool is_receiving, Message*& ended);

  bool awaits_acceptance() const { return !offered_.empty(); }
  void on_acceptance(const Envelope& acceptance);
  bool is_throttled() const { return is_throttled_; }
  void on_throttle() { is_throttled_ = true; }
  /// No acceptance will come, so what was offered goes without one.
  void on_silence();

  void abandon(Messages& ended);

 private:
  struct Item {
    Envelope envelope;
    /// Null for a notice.
    Message* send = nullptr;
  };

  Item take_next();
  void release(std::map<uint32_t, Message*>::iterator offer);

  std::optional<Item> current_;
  /// Notices, and the payloads that have been accepted.
  std::list<Item> replies_;
  Messages unsent_;
  /// By their numbers, which both ends count alike.
  std::map<uint32_t, Message*> offered_;
  uint32_t offers_ = 0;
  bool is_throttled_ = false;
  bool is_silent_ = false;
};

}  // namespace dist_c10d
