// A message is one or more frames in the ring between its two ends.
#include <algorithm>

#include "transport/shm/shm_transport.h"

namespace dist_c10d {
namespace {

// A long message is cut up, so that its reader works while its writer does.
constexpr size_t kLeastFramesInRing = 8;

size_t room_for(size_t payload) { return round_up(sizeof(Frame) + payload, kCacheLine); }

}  // namespace

bool ShmTransport::send(int peer, const Envelope& envelope, ConstBytes payload) {
  if (layout_.has_closed(peer)) throw Disconnected(peer, "it has left the shared memory");
  const size_t capacity = layout_.ring_bytes();
  Cursor& out = outboxes_[peer];
  do {
    const size_t largest =
        std::min(capacity / kLeastFramesInRing, capacity - (out.position & (capacity - 1)));
    const ConstBytes part = clip(payload, out.bytes_moved, largest - sizeof(Frame));
    const uint64_t end = out.position + room_for(part.size());
    // The next frame's line must be free too.
    const auto has_room = [&] { return end + kCacheLine - out.consumed <= capacity; };
    if (!has_room())
      out.consumed = layout_.ring(rank_, peer).consumed.load(std::memory_order_acquire);
    if (!has_room()) return false;

    // The reader looks there next, and must not take an old payload for a frame.
    layout_.frame(rank_, peer, end).size_and_one.store(0, std::memory_order_relaxed);
    Frame& frame = layout_.frame(rank_, peer, out.position);
    (part.size() >= options_.uncached_from ? copy_uncached : copy_bytes)(part, frame.payload());
    frame.envelope = envelope;
    frame.size_and_one.store(static_cast<uint32_t>(part.size() + 1), std::memory_order_release);
    layout_.doorbells()[peer].ring();
    __builtin_prefetch(&layout_.frame(rank_, peer, end + room_for(part.size())), /*for_writing=*/1);
    out.position = end;
    out.bytes_moved += part.size();
    ++moves_;
  } while (out.bytes_moved < payload.size());
  out.bytes_moved = 0;
  return true;
}

Frame* ShmTransport::next_frame(int peer) {
  Frame& frame = layout_.frame(peer, rank_, inboxes_[peer].position);
  const auto is_there = [&] { return frame.size_and_one.load(std::memory_order_acquire) != 0; };
  return has_made(peer, is_there) ? &frame : nullptr;
}

const Envelope* ShmTransport::peek(int peer) {
  const Frame* frame = next_frame(peer);
  return frame ? &frame->envelope : nullptr;
}

bool ShmTransport::receive(int peer, Bytes payload) {
  Cursor& in = inboxes_[peer];
  do {
    Frame* frame = next_frame(peer);
    if (frame == nullptr) return false;
    const ConstBytes part(frame->payload(),
                          frame->size_and_one.load(std::memory_order_relaxed) - 1);
    prefetch_start(part);
    copy_bytes(part, payload.data() + in.bytes_moved);
    in.position += room_for(part.size());
    in.bytes_moved += part.size();
    ++moves_;
    // Small frames are handed back in batches, which spares each a fence.
    if (in.position - in.consumed >= layout_.ring_bytes() / kLeastFramesInRing) {
      layout_.ring(peer, rank_)
          .consumed.store(in.consumed = in.position, std::memory_order_release);
      layout_.doorbells()[peer].ring();
    }
  } while (in.bytes_moved < payload.size());
  in.bytes_moved = 0;
  return true;
}

}  // namespace dist_c10d
