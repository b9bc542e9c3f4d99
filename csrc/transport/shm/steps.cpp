// In a step, each member publishes its parcels in a slot of its own, and reads the others' slots.
#include <algorithm>

#include "transport/shm/shm_transport.h"

namespace dist_c10d {

void ShmTransport::post_step(std::span<Header> headers, std::span<Parcel> parcels) {
  ConstBytes longest;
  bool all_read_the_same = true;
  for (int peer = 0; peer < size_; ++peer) {
    const ConstBytes outgoing = parcels[peer].outgoing;
    if (peer == rank_ || outgoing.empty()) continue;
    all_read_the_same &= longest.empty() || outgoing.data() == longest.data();
    if (outgoing.size() > longest.size()) longest = outgoing;
  }

  Slot& slot = layout_.slot(rank_, ++step_);
  const size_t stride = all_read_the_same ? 0 : round_up(longest.size(), alignof(max_align_t));
  has_sent_bulk_ = layout_.is_bulk(longest.size());
  if (!all_read_the_same) {
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == rank_) continue;
      fill(slot.payload() + Layout::lane(rank_, peer) * stride, parcels[peer].outgoing);
    }
  } else {
    fill(has_sent_bulk_ ? layout_.bulk(rank_, swaps_) : slot.payload(), longest);
  }
  slot.stride = static_cast<uint32_t>(stride);
  slot.is_bulk = has_sent_bulk_;
  if (!headers.empty()) slot.header = headers[rank_];
  slot.step.store(step_, std::memory_order_release);
  awaited_ = 0;
  ++moves_;
}

void ShmTransport::fill(std::byte* to, ConstBytes bytes) const {
  if (bytes.size() >= options_.uncached_from && !has_read_bulk_) {
    copy_uncached(bytes, to);
  } else {
    copy_bytes(bytes, to);
  }
}

bool ShmTransport::test_step(std::span<Header> headers, std::span<Parcel> parcels) {
  for (; awaited_ < size_; ++awaited_) {
    const int peer = awaited_;
    if (peer == rank_) continue;
    Slot& slot = layout_.slot(peer, step_);
    if (!has_made(peer, [&] { return slot.step.load(std::memory_order_acquire) == step_; })) {
      return false;
    }
    Parcel& parcel = parcels[peer];
    parcel.incoming = slot.is_bulk ? layout_.bulk(peer, swaps_)
                                   : slot.payload() + Layout::lane(peer, rank_) * slot.stride;
    prefetch_start({parcel.incoming, parcel.incoming_size});
    if (!headers.empty()) headers[peer] = slot.header;
    if (has_sent_bulk_ || slot.is_bulk) {
      has_read_bulk_ = slot.is_bulk;
      ++swaps_;
    }
  }
  // Nobody can go on until all have published, so the bells can wait until now. By now our own
  // stores have drained, and the fence is nearly free.
  Doorbell::ring_all(layout_.doorbells());
  // Everyone has finished with our other slot, so its line can be on its way back to this core.
  __builtin_prefetch(&layout_.slot(rank_, step_ + 1), /*for_writing=*/1);
  ++moves_;
  return true;
}

}  // namespace dist_c10d
