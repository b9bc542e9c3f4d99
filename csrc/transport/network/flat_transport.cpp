#include "transport/network/flat_transport.h"

#include <algorithm>
#include <bit>

namespace dist_c10d {
namespace {

// For all members together. A step costs a round trip, and on a busy host a time slice, so they are
// large. The buffers' pages are touched only as they are used.
constexpr size_t kOpeningBudget = size_t{256} << 10;
constexpr size_t kStepBudget = size_t{32} << 20;
// A polled network's steps cost less than adding tensors that overflow the core's cache.
constexpr size_t kHalvedBytesIfPolled = size_t{1} << 20;

Transport::Traits choose_traits(const Network& network, int size, Polling polling) {
  const size_t opening_bytes = std::max<size_t>(std::bit_floor(kOpeningBudget / size), 1024);
  return {.opening_bytes = opening_bytes,
          .step_bytes = std::max(std::bit_floor(kStepBudget / size), opening_bytes),
          .pays_per_receiver = true,
          .halved_bytes = network.is_polled() ? kHalvedBytesIfPolled : kStepBudget,
          .polling = polling};
}

/// Each member starts with its neighbour, so that they do not all turn to rank 0 first.
std::vector<int> peers_of(int rank, int size) {
  std::vector<int> peers;
  for (int distance = 1; distance < size; ++distance) peers.push_back((rank + distance) % size);
  return peers;
}

}  // namespace

FlatTransport::FlatTransport(std::unique_ptr<Network> network, int rank, int size, Polling polling)
    : NetworkTransport(std::move(network), size),
      rank_(rank),
      traits_(choose_traits(this->network(), size, polling)),
      opening_(this->network(), peers_of(rank, size), sizeof(Header) + traits_.opening_bytes),
      outboxes_(std::make_unique_for_overwrite<std::byte[]>(
          size * (sizeof(Header) + traits_.opening_bytes))),
      inboxes_(std::make_unique_for_overwrite<std::byte[]>(size * traits_.step_bytes)),
      sends_(size),
      receives_(size) {}

void FlatTransport::post_step(std::span<Header> headers, std::span<Parcel> parcels) {
  or_abandon(
      [&] { headers.empty() ? post_later_step(parcels) : post_opening(headers[rank_], parcels); });
  ++moves_;
}

bool FlatTransport::test_step(std::span<Header> headers, std::span<Parcel> parcels) {
  poll_network();
  const bool is_over = or_abandon(
      [&] { return headers.empty() ? test_later_step() : test_opening(headers, parcels); });
  moves_ += is_over;
  return is_over;
}

void FlatTransport::post_opening(const Header& header, std::span<const Parcel> parcels) {
  opening_.post([&](int peer) {
    std::byte* outbox = outboxes_.get() + peer * (sizeof(Header) + traits_.opening_bytes);
    std::memcpy(outbox, &header, sizeof(Header));
    copy_bytes(parcels[peer].outgoing, outbox + sizeof(Header));
    return ConstBytes(outbox, sizeof(Header) + parcels[peer].outgoing.size());
  });
}

bool FlatTransport::test_opening(std::span<Header> headers, std::span<Parcel> parcels) {
  if (!opening_.test()) return false;
  for (size_t i = 0; const int peer : opening_.peers()) {
    const std::byte* inbox = opening_.incoming(i++);
    std::memcpy(&headers[peer], inbox, sizeof(Header));
    parcels[peer].incoming = inbox + sizeof(Header);
  }
  return true;
}

void FlatTransport::post_later_step(std::span<Parcel> parcels) {
  for (const int peer : opening_.peers()) {
    Parcel& parcel = parcels[peer];
    const bool is_free =
        parcel.destination != nullptr && parcel.destination != parcel.outgoing.data();
    const Bytes landing(is_free ? parcel.destination : inboxes_.get() + peer * traits_.step_bytes,
                        parcel.incoming_size);
    parcel.incoming = landing.data();
    if (!landing.empty()) network().post(receives_[peer].receiving({peer, Lane::Step}, landing));
  }
  for (const int peer : opening_.peers()) {
    const ConstBytes outgoing = parcels[peer].outgoing;
    if (!outgoing.empty()) network().post(sends_[peer].sending({peer, Lane::Step}, outgoing));
  }
}

bool FlatTransport::test_later_step() const {
  return std::ranges::all_of(receives_, &Transfer::test) &&
         std::ranges::all_of(sends_, &Transfer::test);
}

}  // namespace dist_c10d
