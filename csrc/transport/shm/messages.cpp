// A message is one or more frames in the ring between its two ends. Their payloads lie in cells
// while the sender has any, as it does where messages go both ways, and otherwise in the ring.
#include <algorithm>
#include <numeric>

#include "transport/shm/shm_transport.h"

namespace dist_c10d {
namespace {

// A long message is cut up, so that its reader works while its writer does.
constexpr size_t kLeastFramesInRing = 8;
// Less than this comes with the frame's own line, or with the one that is fetched beside it.
constexpr size_t kLeastInCell = kApart - sizeof(Frame) + 1;

size_t room_for(size_t payload) { return round_up(sizeof(Frame) + payload, kCacheLine); }

}  // namespace

ShmTransport::ShmTransport(std::shared_ptr<Segment> segment, int rank, int size, Options options)
    : segment_(std::move(segment)),
      layout_(size, segment_->data(), options.start),
      rank_(rank),
      size_(size),
      options_(options),
      peers_(size) {
  const size_t each = layout_.cells_each();
  for (int peer = 0; peer < size; ++peer) {
    std::vector<uint8_t>& cells = peers_[peer].cells;
    cells.reserve(2 * each);
    cells.resize(each);
    std::iota(cells.begin(), cells.end(), rank < peer ? 0 : each);
  }
}

bool ShmTransport::send(int peer, const Envelope& envelope, ConstBytes payload, bool is_receiving) {
  if (layout_.has_closed(peer)) throw Disconnected(peer, "it has left the shared memory");
  auto& [out, in, cells] = peers_[peer];
  do {
    // The message that is coming in brings cells, or else ends without waiting for this one.
    if (is_receiving && cells.empty() && in.bytes_moved != 0) return false;
    const auto written = write_frame(peer, envelope, payload.subspan(out.bytes_moved), 0);
    if (!written) return false;
    out.bytes_moved += *written;
  } while (out.bytes_moved < payload.size() && !(is_receiving && cells.empty()));
  if (out.bytes_moved < payload.size()) return false;
  out.bytes_moved = 0;
  return true;
}

[[gnu::flatten]] Attempt ShmTransport::try_send(int peer, const Envelope& envelope,
                                                ConstBytes payload) {
  return !layout_.has_closed(peer) && write_frame(peer, envelope, payload, payload.size())
             ? Attempt::Done
             : Attempt::Declined;
}

std::optional<size_t> ShmTransport::write_frame(int peer, const Envelope& envelope,
                                                ConstBytes bytes, size_t least) {
  Cursor& out = peers_[peer].out;
  std::vector<uint8_t>& cells = peers_[peer].cells;
  const size_t capacity = layout_.ring_bytes();
  const bool is_inline = bytes.size() < kLeastInCell || cells.empty();
  const size_t largest_frame =
      std::min(capacity / kLeastFramesInRing, capacity - (out.position & (capacity - 1)));
  const ConstBytes part =
      clip(bytes, 0, is_inline ? largest_frame - sizeof(Frame) : layout_.cell_bytes());
  const size_t room = room_for(is_inline ? part.size() : 0);
  const uint64_t end = out.position + room;
  // The next frame's line must be free too.
  const auto has_room = [&] { return end + kCacheLine - out.consumed <= capacity; };
  if (!has_room())
    out.consumed = layout_.ring(rank_, peer).consumed.load(std::memory_order_acquire);
  if (!has_room() || part.size() < least) return std::nullopt;

  // The reader looks there next, and must not take an old payload for a frame.
  layout_.frame(rank_, peer, end).size_and_one.store(0, std::memory_order_relaxed);
  Frame& frame = layout_.frame(rank_, peer, out.position);
  if (is_inline) {
    (part.size() >= options_.uncached_from ? copy_uncached : copy_bytes)(part, frame.payload());
    frame.cell = Frame::kInline;
  } else {
    copy_bytes(part, layout_.cell(rank_, peer, cells.back()));
    frame.cell = cells.back();
    cells.pop_back();
  }
  frame.envelope = envelope;
  frame.size_and_one.store(static_cast<uint32_t>(part.size() + 1), std::memory_order_release);
  layout_.doorbells()[peer].ring();
  prefetch_for_writing(&layout_.frame(rank_, peer, end + room));
  out.position = end;
  ++moves_;
  return part.size();
}

Frame* ShmTransport::next_frame(int peer) {
  Frame& frame = layout_.frame(peer, rank_, peers_[peer].in.position);
  const auto is_there = [&] { return frame.size_and_one.load(std::memory_order_acquire) != 0; };
  return has_made(peer, is_there) ? &frame : nullptr;
}

const Envelope* ShmTransport::peek(int peer) {
  const Frame* frame = next_frame(peer);
  return frame ? &frame->envelope : nullptr;
}

bool ShmTransport::receive(int peer, Bytes payload) {
  size_t& moved = peers_[peer].in.bytes_moved;
  do {
    Frame* frame = next_frame(peer);
    if (frame == nullptr) return false;
    moved += read_frame(peer, *frame, payload.data() + moved);
  } while (moved < payload.size());
  moved = 0;
  return true;
}

[[gnu::flatten]] Attempt ShmTransport::try_receive(int peer, const Envelope& expected,
                                                   Bytes payload) {
  Frame& frame = layout_.frame(peer, rank_, peers_[peer].in.position);
  if (payload.size() < kLeastInCell) fetch_with_flag({frame.payload(), payload.size()});
  const uint32_t size_and_one = frame.size_and_one.load(std::memory_order_acquire);
  if (size_and_one == 0) return Attempt::NotYet;
  if (size_and_one != payload.size() + 1 || frame.envelope != expected) return Attempt::Declined;
  read_frame(peer, frame, payload.data());
  return Attempt::Done;
}

size_t ShmTransport::read_frame(int peer, Frame& frame, std::byte* to) {
  const bool is_inline = frame.cell == Frame::kInline;
  const ConstBytes part(is_inline ? frame.payload() : layout_.cell(rank_, peer, frame.cell),
                        frame.size_and_one.load(std::memory_order_relaxed) - 1);
  prefetch_start(part);
  copy_bytes(part, to);
  if (!is_inline) peers_[peer].cells.push_back(frame.cell);
  Cursor& in = peers_[peer].in;
  in.position += room_for(is_inline ? part.size() : 0);
  // Small frames are handed back in batches, which spares each a fence.
  if (in.position - in.consumed >= layout_.ring_bytes() / kLeastFramesInRing) {
    layout_.ring(peer, rank_).consumed.store(in.consumed = in.position, std::memory_order_release);
    layout_.doorbells()[peer].ring();
  }
  ++moves_;
  return part.size();
}

}  // namespace dist_c10d
