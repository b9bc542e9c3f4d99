// Something that moves bytes between a group's members, and never blocks. It knows no tensor.
#pragma once

#include <optional>
#include <vector>

#include "base/doorbell.h"
#include "membership/placement.h"
#include "transport/polling.h"
#include "transport/transfer.h"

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

/// What an exchange carries between this member and one other.
struct Parcel {
  int peer = 0;
  ConstBytes outgoing;
  size_t incoming_size = 0;
  /// Where the incoming bytes are headed, if the transport may put them straight there. It may be
  /// where `outgoing` begins.
  std::byte* destination = nullptr;
  /// Set by the transport: where they are, until its next exchange.
  const std::byte* incoming = nullptr;
};

/// Parcels that move together. One that this member addresses to itself is left alone.
struct Exchange {
  /// If this is not empty, the exchange is an opening, in which all members take part. It then has
  /// a header and a parcel for each, by rank. It sends this member's header to all and fills in the
  /// rest, writes to no destination, and is safe even if the members disagree on sizes.
  std::span<Header> headers;
  std::vector<Parcel> parcels;
  /// Exchanges with the same lane and origin match in the order posted.
  Lane lane = Lane::Block;
  int origin = 0;
  /// For the transport's own use.
  std::vector<Transfer> transfers;
};

/// What some members are to get. If all get the same bytes, one copy serves them.
struct Outgoing {
  Outgoing(std::span<const Parcel> parcels, const auto& receivers, int sender) {
    for (const int receiver : receivers) {
      const ConstBytes bytes = parcels[receiver].outgoing;
      if (receiver == sender || bytes.empty()) continue;
      is_common &= longest.empty() || bytes.data() == longest.data();
      if (bytes.size() > longest.size()) longest = bytes;
    }
  }

  ConstBytes longest;
  bool is_common = true;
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

  bool operator==(const Envelope&) const = default;
};

/// The most bytes in a parcel, as multiples of the widest element.
struct ParcelLimit {
  /// If all who get a parcel get the same bytes.
  size_t common = 0;
  size_t distinct = common;
};

enum class Stop : uint8_t {
  /// Gives up what is in progress. From then on nothing touches the caller's bytes, and only the
  /// other two follow.
  Abandon,
  /// The group has failed: makes the members' calls throw. Any thread may ask for this.
  Disconnect,
  /// Ends the members' waits for this one, and lets go of what it can.
  Close,
};

/// Exchanges and messages may throw `Disconnected`. One thread at a time uses a transport, except
/// where that is said.
class Transport {
 public:
  struct Traits {
    ParcelLimit opening;
    /// For the other exchanges.
    ParcelLimit later;
    /// Whether the same bytes cost as much again for each member that they go to.
    bool pays_per_receiver = false;
    /// From this size, two members save more by each reducing half than the extra exchange costs.
    size_t halved_bytes = 0;
    /// Set if it uses shared memory within these hosts and a network between them. Any members may
    /// then take part in an exchange, and any number of those may be pending. Otherwise there is
    /// one at a time, and it has a parcel for each member, by rank.
    std::optional<Placement> hosts;
    Polling polling = Polling::None;
  };

  virtual ~Transport() = default;
  virtual Traits traits() const = 0;

  virtual void post(Exchange& exchange) = 0;
  /// Moves the pending exchanges along. An opening needs only `test`.
  virtual void progress() {}
  /// True once it is complete.
  virtual bool test(Exchange& exchange) = 0;

  // Messages with each peer keep their order, apart from the exchanges. `send` and `receive` move
  // what they can, and are called with the same arguments until they return true.

  /// With `is_receiving`, the caller takes in what the peer sends between one attempt and the next.
  virtual bool send(int peer, const Envelope& envelope, ConstBytes payload, bool is_receiving) = 0;
  /// That of the next message from the peer, once it has come.
  virtual const Envelope* peek(int peer) = 0;
  /// `payload` has the size of the one that was sent.
  virtual bool receive(int peer, Bytes payload) = 0;
  // The short path, between one message and the next. These never throw.
  virtual Attempt try_send(int /*peer*/, const Envelope& /*envelope*/, ConstBytes /*payload*/) {
    return Attempt::Declined;
  }
  virtual Attempt try_receive(int /*peer*/, const Envelope& /*expected*/, Bytes /*payload*/) {
    return Attempt::Declined;
  }

  /// Grows whenever something has moved.
  uint64_t moves() const { return moves_; }
  /// It rings whenever something may have become able to move. Any thread may use it.
  virtual Doorbell& doorbell() = 0;
  /// A thread is about to sleep on it. Any thread may call this.
  virtual void before_sleep() {}

  virtual void stop(Stop manner) = 0;

 protected:
  uint64_t moves_ = 0;
};

}  // namespace dist_c10d
