#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "transport/shm/layout.h"
#include "transport/shm/segment.h"
#include "transport/shm/uncached_copy.h"
#include "transport/transport.h"

namespace dist_c10d {

/// Moves bytes through a segment that all members have mapped. exchanges.cpp has its
/// exchanges, and messages.cpp its messages.
class ShmTransport final : public Transport {
 public:
  struct Options {
    Polling polling = Polling::Spin;
    /// From this size on, a write over what this member itself wrote last goes around the cache.
    size_t uncached_from = least_uncached_bytes();
    /// Where its `Layout` starts, if the segment has several.
    size_t start = 0;
  };

  /// `segment` has `Layout(size).total_bytes()`.
  ShmTransport(std::shared_ptr<Segment> segment, int rank, int size, Options options);

  Traits traits() const override {
    return {.opening = layout_.parcel_limit(),
            .later = layout_.parcel_limit(),
            .polling = options_.polling};
  }

  void post(Exchange& exchange) override;
  bool test(Exchange& exchange) override;
  bool send(int peer, const Envelope& envelope, ConstBytes payload, bool is_receiving) override;
  const Envelope* peek(int peer) override;
  bool receive(int peer, Bytes payload) override;
  Attempt try_send(int peer, const Envelope& envelope, ConstBytes payload) override;
  Attempt try_receive(int peer, const Envelope& expected, Bytes payload) override;

  Doorbell& doorbell() override { return layout_.doorbells()[rank_]; }
  void stop(Stop manner) override {
    if (manner == Stop::Abandon) return;
    layout_.has_closed(rank_) = true;
    Doorbell::ring_all(layout_.doorbells());
  }

 private:
  /// One end's view of a ring.
  struct Cursor {
    uint64_t position = 0;
    /// What the ring's own count is known to have reached.
    uint64_t consumed = 0;
    /// Of the message in progress.
    size_t bytes_moved = 0;
  };
  struct Peer {
    Cursor out;
    Cursor in;
    /// The cells that this member may write, with the one that it read most recently last.
    std::vector<uint8_t> cells;
  };

  /// Whether `peer` has made `is_ready` true. Throws if it never will.
  template <class Ready>
  bool has_made(int peer, Ready is_ready) const {
    if (is_ready()) return true;
    if (!layout_.has_closed(peer)) return false;
    // A peer closes after its last write, so that gets another look.
    if (is_ready()) return true;
    throw Disconnected(peer, "it has left the shared memory");
  }

  /// Copies into this round's slot.
  void fill(std::byte* to, ConstBytes bytes) const;
  /// Returns how much of `bytes` went into it, or nothing if the ring has no room for `least`.
  std::optional<size_t> write_frame(int peer, const Envelope& envelope, ConstBytes bytes,
                                    size_t least);
  /// Null until it has come.
  Frame* next_frame(int peer);
  /// Returns the size of its payload.
  size_t read_frame(int peer, Frame& frame, std::byte* to);

  std::shared_ptr<Segment> segment_;
  const Layout layout_;
  const int rank_;
  const int size_;
  const Options options_;

  /// The number of the latest exchange.
  uint32_t round_ = 0;
  /// The members before this one have published the current round.
  int awaited_ = 0;
  /// How often a pair has swapped its areas for bulk.
  uint32_t swaps_ = 0;
  bool has_sent_bulk_ = false;
  /// Whether each area last held a parcel that this member read: its own, and then the other.
  bool has_read_own_bulk_ = false;
  bool has_read_other_bulk_ = false;
  std::vector<Peer> peers_;
};

}  // namespace dist_c10d
