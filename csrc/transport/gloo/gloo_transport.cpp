#include "transport/gloo/gloo_transport.h"

#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "dist_c10d/errors.h"
#include "dist_c10d/types.h"

namespace dist_c10d {
namespace {

// For all members together. A step costs a round trip, and on a busy host a time slice, so they are
// large. The buffers' pages are touched only as they are used.
constexpr size_t kOpeningBudget = size_t{256} << 10;
constexpr size_t kStepBudget = size_t{32} << 20;
constexpr size_t kHeaderRoom = round_up(sizeof(Header), alignof(max_align_t));

std::vector<at::Tensor> wrap(ConstBytes bytes) {
  return {at::from_blob(const_cast<std::byte*>(bytes.data()), {std::ssize(bytes)}, at::kByte)};
}

template <class Start>
void add_transfer(Batch& batch, int peer, ConstBytes bytes, Start start) {
  if (bytes.empty()) return;
  auto tensors = wrap(bytes);
  try {
    batch.transfers.emplace_back(peer, start(tensors));
  } catch (const std::exception& error) {
    batch.transfers.clear();
    throw Disconnected(peer, message_of(error));
  }
}

template <class Fn>
void for_each_peer(int rank, int size, Fn fn) {
  // Each member starts with its neighbour, so that they do not all turn to rank 0 first.
  for (int distance = 1; distance < size; ++distance) fn((rank + distance) % size);
}

}  // namespace

GlooTransport::GlooTransport(c10::intrusive_ptr<c10d::Backend> gloo, int rank, int size)
    : gloo_(std::move(gloo)),
      rank_(rank),
      size_(size),
      opening_bytes_(std::max<size_t>(std::bit_floor(kOpeningBudget / size), 1024)),
      step_bytes_(std::max(std::bit_floor(kStepBudget / size), opening_bytes_)),
      inboxes_(std::make_unique_for_overwrite<std::byte[]>(size * (kHeaderRoom + step_bytes_))),
      outboxes_(std::make_unique_for_overwrite<std::byte[]>(size * (kHeaderRoom + opening_bytes_))),
      peers_(size) {
  if (size > 1) completions_.run([this] { listen(); });
}

std::byte* GlooTransport::inbox(int peer) const {
  return inboxes_.get() + peer * (kHeaderRoom + step_bytes_);
}

void GlooTransport::post_send(Batch& batch, int peer, Tag tag, ConstBytes bytes) {
  add_transfer(batch, peer, bytes,
               [&](auto& tensors) { return gloo_->send(tensors, peer, static_cast<int>(tag)); });
}

void GlooTransport::post_receive(Batch& batch, int peer, Tag tag, Bytes bytes) {
  add_transfer(batch, peer, bytes,
               [&](auto& tensors) { return gloo_->recv(tensors, peer, static_cast<int>(tag)); });
}

bool GlooTransport::test(Batch& batch) {
  if (batch.state != Batch::State::Over) return false;
  batch.state = Batch::State::Idle;
  ++moves_;
  if (const auto failure = std::exchange(batch.failure, std::nullopt)) throw Disconnected(*failure);
  return true;
}

void GlooTransport::post_step(std::span<Header> headers, std::span<Parcel> parcels) {
  const bool is_opening = !headers.empty();
  for_each_peer(rank_, size_, [&](int peer) {
    Parcel& parcel = parcels[peer];
    // Gloo ends the process when a message is larger than its buffer, and accepts a shorter one, so
    // until the headers are known every buffer has the full size.
    const bool is_free =
        parcel.destination != nullptr && parcel.destination != parcel.outgoing.data();
    const Bytes landing =
        is_opening ? Bytes(inbox(peer), kHeaderRoom + opening_bytes_)
                   : Bytes(is_free ? parcel.destination : inbox(peer), parcel.incoming_size);
    post_receive(step_, peer, Tag::Step, landing);
    parcel.incoming = landing.data() + (is_opening ? kHeaderRoom : 0);
  });
  for_each_peer(rank_, size_, [&](int peer) {
    const ConstBytes outgoing = parcels[peer].outgoing;
    if (!is_opening) return post_send(step_, peer, Tag::Step, outgoing);
    std::byte* outbox = outboxes_.get() + peer * (kHeaderRoom + opening_bytes_);
    std::memset(outbox, 0, kHeaderRoom);
    std::memcpy(outbox, &headers[rank_], sizeof(Header));
    copy_bytes(outgoing, outbox + kHeaderRoom);
    post_send(step_, peer, Tag::Step, {outbox, kHeaderRoom + outgoing.size()});
  });
  completions_.watch(step_);
  ++moves_;
}

bool GlooTransport::test_step(std::span<Header> headers, std::span<Parcel> /*parcels*/) {
  if (!test(step_)) return false;
  if (headers.empty()) return true;
  for_each_peer(rank_, size_,
                [&](int peer) { std::memcpy(&headers[peer], inbox(peer), sizeof(Header)); });
  return true;
}

// Even an empty message has a payload. So a send ends only when its receiver has seen its envelope,
// and once a member has left, none of its messages is on the way.

bool GlooTransport::send(int peer, const Envelope& envelope, ConstBytes payload,
                         bool /*is_receiving*/) {
  Peer& to = peers_[peer];
  if (to.sending.state == Batch::State::Idle) {
    to.outgoing = envelope;
    post_send(to.sending, peer, Tag::Envelope, bytes_of(to.outgoing));
    post_send(to.sending, peer, Tag::Payload, payload.empty() ? bytes_of(to.tokens[0]) : payload);
    completions_.watch(to.sending);
  }
  return test(to.sending);
}

const Envelope* GlooTransport::peek(int peer) {
  const std::lock_guard lock(envelopes_mutex_);
  if (!peers_[peer].envelopes.empty()) return &peers_[peer].envelopes.front();
  if (listener_failure_) throw Disconnected(peer, *listener_failure_);
  return nullptr;
}

bool GlooTransport::receive(int peer, Bytes payload) {
  Peer& from = peers_[peer];
  if (from.receiving.state == Batch::State::Idle) {
    post_receive(from.receiving, peer, Tag::Payload,
                 payload.empty() ? bytes_of(from.tokens[1]) : payload);
    completions_.watch(from.receiving);
    const std::lock_guard lock(envelopes_mutex_);
    from.envelopes.pop_front();
  }
  return test(from.receiving);
}

void GlooTransport::listen() {
  Envelope envelope;
  auto tensors = wrap(bytes_of(envelope));
  try {
    while (true) {
      const auto transfer = gloo_->recvAnysource(tensors, static_cast<int>(Tag::Envelope));
      completions_.wait(*transfer);
      {
        const std::lock_guard lock(envelopes_mutex_);
        peers_[transfer->sourceRank()].envelopes.push_back(envelope);
      }
      doorbell().ring();
    }
  } catch (const std::exception& error) {
    const std::lock_guard lock(envelopes_mutex_);
    listener_failure_ = message_of(error);
  }
}

// Gloo's thread spins when data comes for a transfer that was given up. Its abort() does nothing,
// but a wait that times out closes every connection.
void GlooTransport::disconnect() {
  const std::shared_lock lock(closing_);
  if (!gloo_ || size_ == 1) return;
  std::byte unused{};
  auto tensors = wrap({&unused, 1});
  try {
    gloo_->recvAnysource(tensors, static_cast<int>(Tag::NeverSent))->wait(Duration{1});
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): that is the timeout.
  }
}

void GlooTransport::close() {
  completions_.abort();
  const std::unique_lock lock(closing_);
  gloo_.reset();
}

}  // namespace dist_c10d
