// A message is one or more frames in the ring between its two ends.
#include <algorithm>

#include "transport/shm/shm_transport.h"

namespace dist_c10d {
namespace {

// A long message is cut up, so that its reader works while its writer does.
constexpr size_t kLeastFramesInRing = 8;
// Past the caches, the kernel's copy is slower than two of ours.
constexpr size_t kLargestPulledMessage = size_t{8} << 20;
// The most that is pulled before other calls get a turn.
constexpr size_t kLargestPull = size_t{2} << 20;

size_t room_for(size_t payload) { return round_up(sizeof(Frame) + payload, kCacheLine); }

}  // namespace

bool ShmTransport::send(int peer, const Envelope& envelope, ConstBytes payload, bool is_receiving) {
  Cursor& out = outboxes_[peer];
  const Ring& ring = layout_.ring(rank_, peer);
  if (out.has_exposed) {
    const auto is_pulled = [&] {
      return ring.consumed.load(std::memory_order_acquire) == out.position;
    };
    if (!has_made(peer, is_pulled)) return false;
    out.has_exposed = false;
    if (!ring.cannot_pull) out.bytes_moved = payload.size();
    ++moves_;
  } else if (layout_.has_closed(peer)) {
    throw Disconnected(peer, "it has left the shared memory");
  } else if (payload.empty()) {
    return write_frame(peer, envelope, {}, /*is_remote=*/false).has_value();
  }

  while (out.bytes_moved < payload.size()) {
    const ConstBytes rest = payload.subspan(out.bytes_moved);
    // Two copies side by side are quicker than the kernel's one, unless this core has other copying
    // to do. What the ring can hold is never exposed, so that its sender need not wait.
    if (is_receiving && rest.size() >= layout_.ring_bytes() &&
        payload.size() <= kLargestPulledMessage && !ring.cannot_pull) {
      RemoteBuffer remote = exporter_.expose(rest.data());
      out.has_exposed =
          write_frame(peer, envelope, bytes_of(remote), /*is_remote=*/true).has_value();
      return false;
    }
    const auto written = write_frame(peer, envelope, rest, /*is_remote=*/false);
    if (!written) return false;
    out.bytes_moved += *written;
  }
  out.bytes_moved = 0;
  return true;
}

std::optional<size_t> ShmTransport::write_frame(int peer, const Envelope& envelope,
                                                ConstBytes bytes, bool is_remote) {
  static_assert(sizeof(Frame) + sizeof(RemoteBuffer) <= kCacheLine);
  const size_t capacity = layout_.ring_bytes();
  Cursor& out = outboxes_[peer];
  const size_t largest =
      std::min(capacity / kLeastFramesInRing, capacity - (out.position & (capacity - 1)));
  const ConstBytes part = clip(bytes, 0, largest - sizeof(Frame));
  const uint64_t end = out.position + room_for(part.size());
  // The next frame's line must be free too.
  const auto has_room = [&] { return end + kCacheLine - out.consumed <= capacity; };
  if (!has_room())
    out.consumed = layout_.ring(rank_, peer).consumed.load(std::memory_order_acquire);
  if (!has_room()) return std::nullopt;

  // The reader looks there next, and must not take an old payload for a frame.
  layout_.frame(rank_, peer, end).size_and_one.store(0, std::memory_order_relaxed);
  Frame& frame = layout_.frame(rank_, peer, out.position);
  (part.size() >= options_.uncached_from ? copy_uncached : copy_bytes)(part, frame.payload());
  frame.is_remote = is_remote;
  frame.envelope = envelope;
  frame.size_and_one.store(static_cast<uint32_t>(part.size() + 1), std::memory_order_release);
  layout_.doorbells()[peer].ring();
  __builtin_prefetch(&layout_.frame(rank_, peer, end + room_for(part.size())), /*for_writing=*/1);
  out.position = end;
  ++moves_;
  return part.size();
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

bool ShmTransport::pull(int peer, const RemoteBuffer& remote, Bytes rest) {
  Cursor& in = inboxes_[peer];
  const Bytes part = clip(rest, in.bytes_pulled, kLargestPull);
  // The first read is of the proof alone, so that none is of a stranger's data.
  if ((in.bytes_pulled == 0 && !remote.read(0, {})) || !remote.read(in.bytes_pulled, part)) {
    layout_.ring(peer, rank_).cannot_pull = true;
  } else if (in.bytes_pulled + part.size() < rest.size()) {
    in.bytes_pulled += part.size();
    return false;
  } else {
    in.bytes_moved += rest.size();
  }
  in.bytes_pulled = 0;
  return true;
}

bool ShmTransport::receive(int peer, Bytes payload) {
  Cursor& in = inboxes_[peer];
  do {
    Frame* frame = next_frame(peer);
    if (frame == nullptr) return false;
    const ConstBytes part(frame->payload(),
                          frame->size_and_one.load(std::memory_order_relaxed) - 1);
    ++moves_;
    if (frame->is_remote) {
      RemoteBuffer remote;
      copy_bytes(part, bytes_of(remote).data());
      if (!pull(peer, remote, payload.subspan(in.bytes_moved))) return false;
    } else {
      prefetch_start(part);
      copy_bytes(part, payload.data() + in.bytes_moved);
      in.bytes_moved += part.size();
    }
    in.position += room_for(part.size());
    // Small frames are handed back in batches, which spares each a fence.
    if (frame->is_remote ||
        in.position - in.consumed >= layout_.ring_bytes() / kLeastFramesInRing) {
      layout_.ring(peer, rank_)
          .consumed.store(in.consumed = in.position, std::memory_order_release);
      layout_.doorbells()[peer].ring();
    }
  } while (in.bytes_moved < payload.size());
  in.bytes_moved = 0;
  return true;
}

}  // namespace dist_c10d
