#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "transport/shm/cross_memory.h"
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
  ShmTransport(std::shared_ptr<Segment> segment, int rank, int size, Options options)
      : segment_(std::move(segment)),
        layout_(size, segment_->data(), options.start),
        rank_(rank),
        size_(size),
        options_(options),
        outboxes_(size),
        inboxes_(size) {}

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

  Doorbell& doorbell() override { return layout_.doorbells()[rank_]; }
  void abandon() override { exporter_.withdraw(); }
  void disconnect() override { close(); }
  void close() override {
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
    /// For the writer: whether it has exposed the rest, for the reader to pull.
    bool has_exposed = false;
    /// For the reader: how much of that it has pulled.
    size_t bytes_pulled = 0;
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
  /// Returns how much of `bytes` went into it, or nothing if the ring is full. A `RemoteBuffer`
  /// goes whole.
  std::optional<size_t> write_frame(int peer, const Envelope& envelope, ConstBytes bytes,
                                    bool is_remote);
  /// Null until it has come.
  Frame* next_frame(int peer);
  /// Reads some of the buffer. True once it has all been read, or has been declined.
  bool pull(int peer, const RemoteBuffer& remote, Bytes rest);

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
  /// Whether the area that is now this member's last held a parcel that it read.
  bool has_read_bulk_ = false;
  std::vector<Cursor> outboxes_;
  std::vector<Cursor> inboxes_;
  BufferExporter exporter_;
};

}  // namespace dist_c10d
