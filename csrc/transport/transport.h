// The seam below the CPU engine: something that moves bytes. It knows nothing of libtorch.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <stdexcept>

#include "base/bytes.h"
#include "base/ticks.h"

namespace dist_c10d {

/// Small enough to share a cache line with a ready flag and a small payload.
struct Header {
  /// The primitive, op, dtype and root.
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

/// A connection ended. The group's watch finds out why.
struct Disconnected : std::runtime_error {
  Disconnected(int peer, const std::string& symptom) : std::runtime_error(symptom), peer(peer) {}
  int peer;
};

/// A collective is a series of steps, which all members take together. Spans are by group rank, and
/// this member's own parcel is ignored. Any call may throw `Disconnected`.
class Transport {
 public:
  struct Traits {
    /// The most bytes in a parcel of an opening step, and of a later one. Multiples of 64.
    size_t opening_bytes = 0;
    size_t step_bytes = 0;
    /// Whether the same bytes cost as much again for each member that they go to.
    bool pays_per_receiver = false;
    bool polls_interrupts = false;
  };

  virtual ~Transport() = default;
  virtual Traits traits() const = 0;

  /// A call's first step. It sends `headers[rank]` to all and fills in the others. It writes to no
  /// destination, and is safe even if the members disagree on sizes. Returns the time waited.
  virtual Ticks open(std::span<Header> headers, std::span<Parcel> parcels) = 0;
  virtual void step(std::span<Parcel> parcels) = 0;
  /// As in `Backend`.
  virtual bool use_idle_moments(const std::function<void()>& /*chore*/) { return false; }

  /// A stream to and from each member, apart from the steps. Each `read` has the size of the
  /// `write` that it meets. One thread at a time uses each direction of each stream.
  virtual void write(int peer, ConstBytes bytes) = 0;
  virtual void read(int peer, Bytes bytes) = 0;

  /// Makes present and future waits throw. Any thread may call it.
  virtual void interrupt() = 0;
  /// After `interrupt`, when the group has failed: drops what is still on its way.
  virtual void disconnect() {}
  /// Ends the members' waits for this one, and lets go of what it can. No call is in progress.
  virtual void close() = 0;
};

}  // namespace dist_c10d
