// In an exchange, each member publishes its parcels in a slot of its own, and reads the others'.
#include <ranges>

#include "transport/shm/shm_transport.h"

namespace dist_c10d {
namespace {

// With more, the reader would keep taking lines from a writer that has yet to fill them.
constexpr size_t kMostFetchedAhead = 512;

}  // namespace

void ShmTransport::post(Exchange& exchange) {
  const std::span<const Parcel> parcels = exchange.parcels;
  const auto [longest, is_common] = Outgoing(parcels, std::views::iota(0, size_), rank_);
  Slot& slot = layout_.slot(rank_, ++round_);
  const size_t stride = is_common ? 0 : round_up(longest.size(), alignof(max_align_t));
  has_sent_bulk_ = layout_.is_bulk(longest.size());
  if (!is_common) {
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == rank_) continue;
      fill(slot.payload() + Layout::lane(rank_, peer) * stride, parcels[peer].outgoing);
    }
  } else {
    fill(has_sent_bulk_ ? layout_.bulk(rank_, swaps_) : slot.payload(), longest);
  }
  slot.stride = static_cast<uint32_t>(stride);
  slot.is_bulk = has_sent_bulk_;
  if (!exchange.headers.empty()) slot.header = exchange.headers[rank_];
  slot.round.store(round_, std::memory_order_release);
  awaited_ = 0;
  ++moves_;
}

void ShmTransport::fill(std::byte* to, ConstBytes bytes) const {
  if (bytes.size() >= options_.uncached_from && !has_read_own_bulk_) {
    copy_uncached(bytes, to);
  } else {
    copy_bytes(bytes, to);
  }
}

bool ShmTransport::test(Exchange& exchange) {
  for (; awaited_ < size_; ++awaited_) {
    const int peer = awaited_;
    if (peer == rank_) continue;
    Slot& slot = layout_.slot(peer, round_);
    Parcel& parcel = exchange.parcels[peer];
    if (const size_t size = parcel.incoming_size; layout_.is_pair() && size <= kMostFetchedAhead)
      fetch_with_flag({layout_.is_bulk(size) ? layout_.bulk(peer, swaps_) : slot.payload(), size});
    if (!has_made(peer, [&] { return slot.round.load(std::memory_order_acquire) == round_; })) {
      return false;
    }
    parcel.incoming = slot.is_bulk ? layout_.bulk(peer, swaps_)
                                   : slot.payload() + Layout::lane(peer, rank_) * slot.stride;
    prefetch_start({parcel.incoming, parcel.incoming_size});
    if (!exchange.headers.empty()) exchange.headers[peer] = slot.header;
    if (has_sent_bulk_ || slot.is_bulk) {
      has_read_own_bulk_ &= !has_sent_bulk_;
      has_read_other_bulk_ |= slot.is_bulk;
      std::swap(has_read_own_bulk_, has_read_other_bulk_);
      ++swaps_;
    }
  }
  // Nobody can go on until all have published, so the bells can wait until now. By now our own
  // stores have drained, and the fence is nearly free.
  Doorbell::ring_all(layout_.doorbells());
  // Everyone has finished with our other slot, so its line can be on its way back to this core.
  prefetch_for_writing(&layout_.slot(rank_, round_ + 1));
  ++moves_;
  return true;
}

}  // namespace dist_c10d
