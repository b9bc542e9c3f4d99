#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "transport/shm/layout.h"
#include "transport/shm/loan.h"
#include "transport/shm/segment.h"
#include "transport/shm/uncached_copy.h"
#include "transport/transport.h"

namespace dist_c10d {

/// Moves bytes through a segment that all members have mapped. steps.cpp has its steps, and
/// messages.cpp its messages.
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
    return {.opening_bytes = layout_.parcel_bytes(),
            .step_bytes = layout_.parcel_bytes(),
            .polling = options_.polling};
  }

  void post_step(std::span<Header> headers, std::span<Parcel> parcels) override;
  bool test_step(std::span<Header> headers, std::span<Parcel> parcels) override;
  bool send(int peer, const Envelope& envelope, ConstBytes payload, bool is_receiving) override;
  const Envelope* peek(int peer) override;
  bool receive(int peer, Bytes payload) override;

  Doorbell& doorbell() override { return layout_.doorbells()[rank_]; }
  void abandon() override { lender_.withdraw(); }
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
    /// For the writer: whether the rest is on loan.
    bool has_lent = false;
    /// For the reader: how much of the loan it has read.
    size_t bytes_borrowed = 0;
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

  /// Copies into this step's slot.
  void fill(std::byte* to, ConstBytes bytes) const;
  /// Returns how much of `bytes` went into it, or nothing if the ring is full. A loan goes whole.
  std::optional<size_t> write_frame(int peer, const Envelope& envelope, ConstBytes bytes,
                                    bool is_loan);
  /// Null until it has come.
  Frame* next_frame(int peer);
  /// Reads some of the loan. True once it has all been read, or has been declined.
  bool borrow(int peer, const Loan& loan, Bytes rest);

  std::shared_ptr<Segment> segment_;
  const Layout layout_;
  const int rank_;
  const int size_;
  const Options options_;

  uint32_t step_ = 0;
  /// The members before this one have published the current step.
  int awaited_ = 0;
  /// How often a pair has swapped its areas for bulk.
  uint32_t swaps_ = 0;
  bool has_sent_bulk_ = false;
  /// Whether the area that is now this member's last held a parcel that it read.
  bool has_read_bulk_ = false;
  std::vector<Cursor> outboxes_;
  std::vector<Cursor> inboxes_;
  Lender lender_;
};

}  // namespace dist_c10d
