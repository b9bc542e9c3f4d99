// What lies where in a group's segment. All zeros is the initial state.
#pragma once

#include <algorithm>
#include <atomic>
#include <bit>

#include "transport/transport.h"

namespace dist_c10d {

// Processors fetch lines in pairs, so what different members write is kept two lines apart.
inline constexpr size_t kApart = 2 * kCacheLine;

/// Asks for a line in the state in which it can be written.
inline void prefetch_for_writing(const void* line) {
#if defined(__x86_64__)
  // Where it is not implemented it does nothing, but compilers wait to be told that it is.
  asm volatile("prefetchw %0" : : "m"(*static_cast<const char*>(line)));
#else
  __builtin_prefetch(line, 1);
#endif
}

/// For a reader that is polling a flag. Asking for the payload only afterwards would take a second
/// trip between the cores.
inline void fetch_with_flag(ConstBytes payload) {
  for (size_t end = payload.size(); end > 0; end -= std::min(end, kCacheLine))
    __builtin_prefetch(&payload[end - 1]);
}

/// What a member publishes in a round. The flag, the header and the first bytes of the payload that
/// follows share a cache line, so a small call moves one line per member.
struct Slot {
  std::atomic<uint32_t> round;
  /// The distance between the parcels for successive receivers; 0 if all read the same bytes.
  uint32_t stride : 31;
  /// The parcel is in the member's `Layout::bulk` instead.
  uint32_t is_bulk : 1;
  Header header;

  std::byte* payload() { return reinterpret_cast<std::byte*>(this + 1); }
};

/// Part of a message. It begins on a cache line, which a small message shares.
struct alignas(32) Frame {
  static constexpr uint8_t kInline = UINT8_MAX;

  /// One more than the size of its payload, and 0 until that is there.
  std::atomic<uint32_t> size_and_one;
  /// The `Layout::cell` that holds the payload, unless that follows the frame.
  uint8_t cell;
  Envelope envelope;

  std::byte* payload() { return reinterpret_cast<std::byte*>(this + 1); }
};

/// What the reader of a ring of frames tells its writer.
struct Ring {
  alignas(kApart) std::atomic<uint64_t> consumed;
};

class Layout {
 public:
  /// Layouts in one segment share their doorbells and flags. Each has the rest to itself, from
  /// `start`, which is the `total_bytes` of the one before.
  explicit Layout(int size, std::byte* base = nullptr, size_t start = 0)
      : size_(size), base_(base), start_(start) {}

  size_t total_bytes() const { return cells_ + size_ * peers_ * pool_bytes_; }
  ParcelLimit parcel_limit() const { return {kLargestChunk, parcel_bytes_}; }
  size_t ring_bytes() const { return ring_bytes_; }

  std::span<Doorbell> doorbells() const { return {&at<Doorbell>(0), size_}; }
  std::atomic<bool>& has_closed(int member) const { return at<std::atomic<bool>>(flags_ + member); }

  /// Rounds alternate between two slots. A member starts round n + 2 only after all have published
  /// n + 1, which they do only after reading n, so no slot is overwritten while it is read.
  Slot& slot(int member, uint32_t round) const {
    const size_t index = is_pair() ? (member + round) % 2 : 2 * member + round % 2;
    return at<Slot>(slots_ + index * slot_bytes_);
  }
  /// Two members swap one pair of slots, so that each writes the lines that it has just read and
  /// already holds. Between cores that share no cache, that doubles the bandwidth.
  bool is_pair() const { return size_ == 2; }
  /// Their parcels of several lines have areas apart, which they swap only after a round that used
  /// one. A small round between two larger ones would otherwise undo the swap.
  bool is_bulk(size_t bytes) const { return is_pair() && bytes >= kLeastBulk; }
  std::byte* bulk(int member, uint32_t swaps) const {
    return reinterpret_cast<std::byte*>(&slot(member, swaps)) + kBulkOffset;
  }

  Ring& ring(int from, int to) const { return at<Ring>(rings_ + pair(from, to) * sizeof(Ring)); }
  Frame& frame(int from, int to, uint64_t position) const {
    return at<Frame>(rings_data_ + pair(from, to) * ring_bytes_ + (position & (ring_bytes_ - 1)));
  }

  /// Two members share some cells for their messages, and each begins with half. A cell passes to
  /// whoever reads it, for the reason that a pair swaps its slots.
  size_t cell_bytes() const { return cell_bytes_; }
  size_t cells_each() const { return pool_bytes_ / cell_bytes_; }
  std::byte* cell(int one, int other, size_t index) const {
    const size_t high = std::max(one, other);
    const size_t couple = high * (high - 1) / 2 + std::min(one, other);
    return &at<std::byte>(cells_ + couple * 2 * pool_bytes_ + index * cell_bytes_);
  }

  /// The receiver's position among the sender's peers.
  static size_t lane(int from, int to) { return to > from ? to - 1 : to; }

 private:
  // Per member: two slots and a set of rings, each within the budget, and cells within half of it.
  static constexpr size_t kBudget = size_t{2} << 20;
  // Small enough to stay in a core's own cache between being written and being read.
  static constexpr size_t kLargestChunk = size_t{128} << 10;
  // Its reader starts on one while its writer fills the next.
  static constexpr size_t kLargestCell = size_t{32} << 10;
  static constexpr size_t kLargestPool = 16 * kLargestCell;
  static constexpr size_t kPage = 4096;
  static constexpr size_t kLeastBulk = 2 * kCacheLine;
  static constexpr size_t kBulkOffset = kPage;

  template <class T>
  T& at(size_t offset) const {
    return *reinterpret_cast<T*>(base_ + offset);
  }
  size_t pair(int from, int to) const { return from * peers_ + lane(from, to); }

  size_t size_;
  std::byte* base_;
  size_t start_;
  size_t peers_ = std::max<size_t>(size_ - 1, 1);
  size_t parcel_bytes_ = std::min(kLargestChunk, std::bit_floor(kBudget / peers_));
  size_t ring_bytes_ = std::min(2 * kLargestChunk, std::bit_floor(kBudget / peers_));
  size_t pool_bytes_ = std::min(kLargestPool, std::bit_floor(kBudget / 2 / peers_));
  size_t cell_bytes_ = std::min(kLargestCell, pool_bytes_ / 4);
  size_t slot_bytes_ =
      round_up((is_pair() ? kBulkOffset : sizeof(Slot)) + peers_ * parcel_bytes_, kPage);
  size_t flags_ = round_up(size_ * sizeof(Doorbell), kApart);
  size_t rings_ = start_ + round_up(flags_ + size_, kApart);
  size_t slots_ = round_up(rings_ + size_ * peers_ * sizeof(Ring), kPage);
  size_t rings_data_ = slots_ + 2 * size_ * slot_bytes_;
  size_t cells_ = rings_data_ + size_ * peers_ * ring_bytes_;
};

}  // namespace dist_c10d
