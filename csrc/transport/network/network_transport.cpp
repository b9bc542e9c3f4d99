#include "transport/network/network_transport.h"

#include <bit>
#include <numeric>

namespace dist_c10d {
namespace {

// These budgets are for all members together. An exchange costs a round trip, and on a busy host a
// time slice, so they are large. The buffers' pages are touched only as they are used.
constexpr size_t kOpeningBudget = size_t{256} << 10;
constexpr size_t kParcelBudget = size_t{32} << 20;
// A polled network's exchanges cost less than adding tensors that overflow the core's cache.
constexpr size_t kHalvedBytesIfPolled = size_t{1} << 20;
// With shared memory. Past this, passing one sum from host to host is quicker than giving every
// host every term.
constexpr size_t kHostsOpeningBudget = size_t{128} << 10;
// Large blocks move in pieces, so that all the links on their way are busy at once.
constexpr size_t kHostsParcelBytes = size_t{128} << 10;
// Room to explain a mismatch.
constexpr size_t kLeastOpeningBytes = 512;
constexpr size_t kWidestElement = 16;

Transport::Traits flat_traits(int size, bool is_polled) {
  const size_t opening = std::max(std::bit_floor(kOpeningBudget / size), 2 * kLeastOpeningBytes);
  return {.opening = {opening},
          .later = {std::max(std::bit_floor(kParcelBudget / size), opening)},
          .pays_per_receiver = true,
          .halved_bytes = is_polled ? kHalvedBytesIfPolled : kParcelBudget};
}

Transport::Traits hosts_traits(const Placement& hosts) {
  size_t most_on_a_host = 0;
  for (int host = 0; host < hosts.hosts(); ++host)
    most_on_a_host = std::max(most_on_a_host, hosts.members_on(host).size());
  const size_t opening =
      std::max(std::bit_floor(kHostsOpeningBudget / hosts.size()), kLeastOpeningBytes);
  return {.opening = {opening, opening / most_on_a_host / kWidestElement * kWidestElement},
          .later = {kHostsParcelBytes},
          .hosts = hosts};
}

}  // namespace

void NetworkTransport::open(int rank, int size, Polling polling,
                            std::optional<SharedMemory> shared) {
  rank_ = rank;
  traits_ = shared ? hosts_traits(shared->placement) : flat_traits(size, is_polled_);
  // A network that is not polled has threads, which need the cores.
  traits_.polling = is_polled_ ? polling : Polling::None;
  if (shared) {
    placement_ = std::move(shared->placement);
    near_messages_ = std::move(shared->messages);
    near_transfers_.emplace(std::move(shared->transfers),
                            placement_->members_on(placement_->host_of(rank)));
  } else {
    std::vector<uint64_t> host_ids(size);
    std::iota(host_ids.begin(), host_ids.end(), 0);
    placement_.emplace(host_ids);
    inboxes_ = std::make_unique_for_overwrite<std::byte[]>(size * traits_.later.common);
  }
  opening_.emplace(*placement_, rank, traits_.opening.common,
                   [this](Transfer& transfer) { route(transfer); });
  peers_ = std::vector<Peer>(size);
}

void NetworkTransport::route(Transfer& transfer) {
  const int peer = transfer.label.peer;
  is_near(peer) ? near_transfers_->post(placement_->local_rank(peer), transfer)
                : post_transfer(transfer);
  ++moves_;
}

void NetworkTransport::post(Exchange& exchange) {
  ++moves_;
  if (!exchange.headers.empty()) return opening_->post(exchange);
  const size_t count = exchange.parcels.size();
  if (exchange.transfers.size() < 2 * count) exchange.transfers = std::vector<Transfer>(2 * count);
  // Receives first. Each member starts after its own rank, so that they do not all turn to rank 0.
  for (size_t i = 0; i < 2 * count; ++i) {
    Parcel& parcel = exchange.parcels[(rank_ + i) % count];
    if (parcel.peer == rank_) continue;
    const Transfer::Label label{parcel.peer, exchange.lane, exchange.origin};
    if (i >= count && !parcel.outgoing.empty()) {
      route(exchange.transfers[i].sending(label, parcel.outgoing));
    } else if (i < count && parcel.incoming_size != 0) {
      std::byte* landing = parcel.destination;
      if (landing == nullptr || landing == parcel.outgoing.data())
        landing = &inboxes_[parcel.peer * traits_.later.common];
      parcel.incoming = landing;
      route(exchange.transfers[i].receiving(label, {landing, parcel.incoming_size}));
    }
  }
}

void NetworkTransport::progress() {
  if (near_transfers_) moves_ += near_transfers_->progress();
  moves_ += poll();
}

bool NetworkTransport::test(Exchange& exchange) {
  bool is_complete = false;
  if (exchange.headers.empty()) {
    is_complete = std::ranges::all_of(exchange.transfers, &Transfer::test);
  } else {
    if (near_transfers_) moves_ += near_transfers_->progress();
    if (opening_->needs_network()) moves_ += poll();
    is_complete = opening_->test(exchange);
  }
  moves_ += is_complete;
  return is_complete;
}

void NetworkTransport::stop(Stop manner) {
  if (near_messages_) near_messages_->stop(manner);
  stop_transfers(manner);
}

}  // namespace dist_c10d
