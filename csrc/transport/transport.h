// Something that moves bytes between a group's members, and never blocks. It knows no tensor.
#pragma once

#include <cstdint>
#include <span>
#include <stdexcept>

#include "base/bytes.h"
#include "base/doorbell.h"

namespace dist_c10d {

/// Small enough to share a cache line with a ready flag and a small payload.
struct Header {
  /// The primitive, op, dtype and root, and whether the root's tensor needs a gradient.
  uint64_t signature = 0;
  /// The most bytes that this member sends to any one.
  uint64_t longest = 0;
  /// A hash of each transfer that this member sends, less one of each that it expects. Over the
  /// group these cancel if the two ends of every transfer agree. So each member can tell whether
  /// all sizes match, even in an uneven all-to-all, of which it knows one row and one column.
  uint64_t balance = 0;
};

/// What one step carries between this member and one other.
struct Parcel {
  ConstBytes outgoing;
  size_t incoming_size = 0;
  /// Where the incoming bytes are headed, if the transport may put them straight there. It may be
  /// where `outgoing` begins.
  std::byte* destination = nullptr;
  /// Set by the transport: where they are, until the next step.
  const std::byte* incoming = nullptr;
};

/// Goes before each message, so that a receiver never asks for the wrong number of bytes.
struct Envelope {
  /// A sender that must not go ahead of its receiver makes an `Offer`, which has no payload, and
  /// sends the `Payload` once it has had an `Acceptance`. A `Throttle` tells it to.
  enum class Kind : uint8_t { Whole, Offer, Acceptance, Payload, Throttle };

  /// In an acceptance or a payload, the number of its offer.
  int32_t tag = 0;
  uint8_t dtype = 0;
  Kind kind = Kind::Whole;
  bool needs_gradient = false;
  /// In an acceptance: whole messages are welcome again.
  bool has_room = false;
  uint64_t size = 0;
};

/// A connection ended. The group's watch finds out why.
struct Disconnected : std::runtime_error {
  Disconnected(int peer, const std::string& symptom) : std::runtime_error(symptom), peer(peer) {}
  int peer;
};

/// What is worth doing before going to sleep, when there is nothing to move.
enum class Polling : uint8_t {
  Spin,
  /// There are more members than cores, so spinning would only keep the awaited one from running.
  Yield,
  None,
};

/// Spans are by group rank, and this member's own parcel is ignored. Steps and messages may throw
/// `Disconnected`. One thread at a time uses it, except where that is said.
class Transport {
 public:
  struct Traits {
    /// The most bytes in a parcel of an opening step, and of a later one. Multiples of 64.
    size_t opening_bytes = 0;
    size_t step_bytes = 0;
    /// Whether the same bytes cost as much again for each member that they go to.
    bool pays_per_receiver = false;
    /// From this size, two members save more by each reducing half than the extra steps cost.
    size_t halved_bytes = 0;
    Polling polling = Polling::None;
  };

  virtual ~Transport() = default;
  virtual Traits traits() const = 0;

  // A collective is a series of steps, which all members take together. Its opening step has
  // headers, and the others have none. That one sends `headers[rank]` to all and fills in the rest,
  // writes to no destination, and is safe even if the members disagree on sizes.

  virtual void post_step(std::span<Header> headers, std::span<Parcel> parcels) = 0;
  /// Takes the same arguments. True once the step is complete.
  virtual bool test_step(std::span<Header> headers, std::span<Parcel> parcels) = 0;

  // Messages with each peer keep their order, apart from the steps. `send` and `receive` move what
  // they can, and are called with the same arguments until they return true.

  /// With `is_receiving`, this member has messages to take in meanwhile.
  virtual bool send(int peer, const Envelope& envelope, ConstBytes payload, bool is_receiving) = 0;
  /// That of the next message from the peer, once it has come.
  virtual const Envelope* peek(int peer) = 0;
  /// `payload` has the size of the one that was sent.
  virtual bool receive(int peer, Bytes payload) = 0;

  /// Grows whenever something has moved.
  uint64_t moves() const { return moves_; }
  /// It rings whenever something may have become able to move. Any thread may use it.
  virtual Doorbell& doorbell() = 0;

  /// Gives up what is in progress. From then on nothing touches the caller's bytes, and only
  /// `disconnect` and `close` follow.
  virtual void abandon() {}
  /// The group has failed: makes the members' calls throw. Any thread may call it.
  virtual void disconnect() = 0;
  /// Ends the members' waits for this one, and lets go of what it can.
  virtual void close() = 0;

 protected:
  uint64_t moves_ = 0;
};

}  // namespace dist_c10d
