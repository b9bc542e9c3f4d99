#include "transport/shm/shm_transport.h"

#include <sched.h>

#include <algorithm>
#include <cstring>
#include <utility>

namespace dist_c10d {
namespace {

using namespace std::chrono_literals;

// A wait spins, then offers its core to others, and only then sleeps. Waking a sleeper takes tens
// of microseconds, which a model that is a little out of step would pay on every call.
constexpr int kSpinsPerRound = 64;
constexpr auto kSpinTime = 30us;
constexpr auto kYieldTime = 2ms;
constexpr auto kSleepSlice = 50ms;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

/// Asks for a parcel's first lines all at once. A kernel that does much to each line would have
/// only a few on their way from the other core, until the processor's own prefetcher caught up.
void prefetch(const Parcel& parcel) {
  constexpr size_t kMostBytes = 4096;
  const size_t size = std::min(parcel.incoming_size, kMostBytes);
  for (size_t at = kCacheLine; at < size; at += kCacheLine)
    __builtin_prefetch(parcel.incoming + at);
}

template <class Ready>
bool spin_for(Ready ready) {
  for (int spin = 0; spin < kSpinsPerRound; ++spin) {
    relax();
    if (ready()) return true;
  }
  return false;
}

}  // namespace

ShmTransport::ShmTransport(std::shared_ptr<Segment> segment, int rank, int size, Options options)
    : segment_(std::move(segment)),
      layout_(size, segment_->data()),
      rank_(rank),
      size_(size),
      options_(options) {}

Transport::Traits ShmTransport::traits() const {
  return {.opening_bytes = layout_.parcel_bytes(),
          .step_bytes = layout_.parcel_bytes(),
          .polls_interrupts = true};
}

template <class Ready>
Ticks ShmTransport::await(int peer, Doorbell& bell, Ready ready) {
  if (ready() || (!options_.crowded && spin_for(ready))) return 0;

  const Ticks start = ticks_now();
  const auto began = std::chrono::steady_clock::now();
  const auto is_hopeless = [&] { return interrupted_ || layout_.has_closed(peer); };
  while (!ready()) {
    // A peer closes after its last write, so `ready` gets another look.
    if (is_hopeless() && !ready()) throw Disconnected(peer, "it has left the shared memory");
    const auto waited = std::chrono::steady_clock::now() - began;
    if (waited < kSpinTime && !options_.crowded) {
      spin_for(ready);
    } else if (waited < kYieldTime) {
      sched_yield();
    } else {
      bell.sleep_unless([&] { return ready() || is_hopeless(); }, kSleepSlice);
      options_.while_asleep();
    }
  }
  return ticks_now() - start;
}

Ticks ShmTransport::open(std::span<Header> headers, std::span<Parcel> parcels) {
  publish(headers[rank_], parcels);
  chore_();
  const Ticks waited = collect(parcels);
  for (int peer = 0; peer < size_; ++peer) {
    if (peer != rank_) headers[peer] = layout_.slot(peer, step_).header;
  }
  return waited;
}

void ShmTransport::step(std::span<Parcel> parcels) {
  publish({}, parcels);
  collect(parcels);
}

void ShmTransport::publish(const Header& header, std::span<const Parcel> parcels) {
  if (interrupted_.load(std::memory_order_relaxed)) throw std::runtime_error("interrupted");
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
  if (!all_read_the_same) {
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == rank_) continue;
      fill(slot.payload() + Layout::lane(rank_, peer) * stride, parcels[peer].outgoing);
    }
  } else {
    fill(slot.payload(), longest);
  }
  slot.stride = static_cast<uint32_t>(stride);
  slot.header = header;
  slot.step.store(step_, std::memory_order_release);
}

void ShmTransport::fill(std::byte* to, ConstBytes bytes) {
  if (bytes.size() >= options_.uncached_from && !std::exchange(has_read_slot_[step_ % 2], false)) {
    copy_uncached(bytes, to);
  } else {
    copy_bytes(bytes, to);
  }
}

Ticks ShmTransport::collect(std::span<Parcel> parcels) {
  Ticks waited = 0;
  for (int peer = 0; peer < size_; ++peer) {
    if (peer == rank_) continue;
    Slot& slot = layout_.slot(peer, step_);
    waited += await(peer, layout_.step_bell(),
                    [&] { return slot.step.load(std::memory_order_acquire) == step_; });
    parcels[peer].incoming = slot.payload() + Layout::lane(peer, rank_) * slot.stride;
    prefetch(parcels[peer]);
    if (layout_.swaps_slots() && parcels[peer].incoming_size >= options_.uncached_from) {
      has_read_slot_[(step_ + 1) % 2] = true;
    }
  }
  // Nobody can go on until all have published, so the bell can wait until now. By now our own
  // stores have drained, and its fence is nearly free.
  layout_.step_bell().ring();
  // Everyone has finished with our other slot, so its line can be on its way back to this core.
  __builtin_prefetch(&layout_.slot(rank_, step_ + 1), /*for_writing=*/1);
  return waited;
}

void ShmTransport::write(int peer, ConstBytes bytes) {
  if (layout_.has_closed(peer)) throw Disconnected(peer, "it has left the shared memory");
  Ring& ring = layout_.ring(rank_, peer);
  const size_t capacity = layout_.ring_bytes();
  for (uint64_t written = ring.written.load(std::memory_order_relaxed); !bytes.empty();) {
    // A quarter at a time, so that the reader works while we do.
    const size_t at = written % capacity;
    const size_t count = std::min({bytes.size(), capacity / 4, capacity - at});
    await(peer, ring.bell, [&] {
      return written + count - ring.consumed.load(std::memory_order_acquire) <= capacity;
    });
    std::byte* to = layout_.ring_data(rank_, peer) + at;
    if (count >= options_.uncached_from) {
      copy_uncached(bytes.first(count), to);
    } else {
      copy_bytes(bytes.first(count), to);
    }
    ring.written.store(written += count, std::memory_order_release);
    ring.bell.ring();
    bytes = bytes.subspan(count);
  }
}

void ShmTransport::read(int peer, Bytes bytes) {
  Ring& ring = layout_.ring(peer, rank_);
  const size_t capacity = layout_.ring_bytes();
  for (uint64_t consumed = ring.consumed.load(std::memory_order_relaxed); !bytes.empty();) {
    const size_t at = consumed % capacity;
    const size_t count = std::min({bytes.size(), capacity / 4, capacity - at});
    await(peer, ring.bell,
          [&] { return ring.written.load(std::memory_order_acquire) >= consumed + count; });
    std::memcpy(bytes.data(), layout_.ring_data(peer, rank_) + at, count);
    ring.consumed.store(consumed += count, std::memory_order_release);
    ring.bell.ring();
    bytes = bytes.subspan(count);
  }
}

void ShmTransport::interrupt() {
  interrupted_ = true;
  ring_all_bells();
}

void ShmTransport::close() {
  layout_.has_closed(rank_) = true;
  ring_all_bells();
}

void ShmTransport::ring_all_bells() {
  layout_.step_bell().ring();
  for (int peer = 0; peer < size_; ++peer) {
    if (peer == rank_) continue;
    layout_.ring(rank_, peer).bell.ring();
    layout_.ring(peer, rank_).bell.ring();
  }
}

}  // namespace dist_c10d
