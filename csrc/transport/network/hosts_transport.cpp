#include "transport/network/hosts_transport.h"

#include <algorithm>
#include <bit>

namespace dist_c10d {
namespace {

// For all members' records together. Past this, passing one sum from host to host is quicker than
// giving every host every term.
constexpr size_t kTableBudget = size_t{128} << 10;
// Room to explain a mismatch.
constexpr size_t kLeastRecordBytes = 512;

/// Its parcels follow it.
struct Record {
  Header header;
  int32_t member = 0;
  /// The distance between the parcels for successive receivers; 0 if all read the same bytes.
  uint32_t stride = 0;
  /// With the parcels.
  uint64_t size = 0;

  static Record at(const std::byte* bytes) {
    Record record;
    std::memcpy(&record, bytes, sizeof(record));
    return record;
  }
};

std::vector<int> other_leaders(const Placement& placement, int rank) {
  std::vector<int> leaders;
  if (placement.local_rank(rank) != 0) return leaders;
  for (int distance = 1; distance < placement.hosts(); ++distance) {
    leaders.push_back(
        placement.members_on((placement.host_of(rank) + distance) % placement.hosts()).front());
  }
  return leaders;
}

size_t most_on_a_host(const Placement& placement) {
  size_t most = 0;
  for (int host = 0; host < placement.hosts(); ++host) {
    most = std::max(most, placement.members_on(host).size());
  }
  return most;
}

size_t room_for(size_t records, size_t record_bytes) {
  return records * (sizeof(Record) + record_bytes);
}

}  // namespace

HostsTransport::HostsTransport(Local local, std::unique_ptr<Network> network, Placement placement,
                               int rank, Polling polling)
    : NetworkTransport(std::move(network), placement.size()),
      placement_(std::move(placement)),
      rank_(rank),
      neighbours_(placement_.members_on(placement_.host_of(rank))),
      polling_(polling),
      record_bytes_(std::max(std::bit_floor(kTableBudget / placement_.size()), kLeastRecordBytes)),
      messages_(std::move(local.messages)),
      near_(std::move(local.transfers), neighbours_),
      leaders_(this->network(), other_leaders(placement_, rank),
               room_for(most_on_a_host(placement_), record_bytes_)),
      table_(
          std::make_unique_for_overwrite<std::byte[]>(room_for(placement_.size(), record_bytes_))),
      inbox_(
          std::make_unique_for_overwrite<std::byte[]>(room_for(placement_.size(), record_bytes_))),
      sends_(neighbours_.size()),
      receives_(neighbours_.size()) {}

void HostsTransport::post(Transfer& transfer) {
  const int peer = transfer.label.peer;
  is_near(peer) ? near_.post(placement_.local_rank(peer), transfer) : network().post(transfer);
  ++moves_;
}

void HostsTransport::progress() {
  moves_ += near_.progress();
  poll_network();
}

void HostsTransport::post_step(std::span<Header> headers, std::span<Parcel> parcels) {
  file_record(headers.empty() ? Header() : headers[rank_], parcels);
  const size_t room = room_for(1, record_bytes_);
  if (is_leader()) {
    for (size_t i = 1; i < neighbours_.size(); ++i) {
      post(receives_[i].receiving({neighbours_[i], Lane::Opening}, {&inbox_[i * room], room}));
    }
  } else {
    const Transfer::Label leader{neighbours_.front(), Lane::Opening};
    post(sends_[0].sending(leader, {table_.get(), table_size_}));
    post(receives_[0].receiving(leader, {inbox_.get(), placement_.size() * room}));
  }
  phase_ = is_leader() ? Phase::Collecting : Phase::Sharing;
}

void HostsTransport::file_record(const Header& header, std::span<const Parcel> parcels) {
  ConstBytes longest;
  bool all_read_the_same = true;
  for (int peer = 0; peer < placement_.size(); ++peer) {
    const ConstBytes outgoing = parcels[peer].outgoing;
    if (peer == rank_ || outgoing.empty()) continue;
    all_read_the_same &= longest.empty() || outgoing.data() == longest.data();
    if (outgoing.size() > longest.size()) longest = outgoing;
  }
  const size_t count = all_read_the_same ? 1 : parcels.size();
  const Record record{header, rank_, static_cast<uint32_t>(all_read_the_same ? 0 : longest.size()),
                      sizeof(Record) + count * longest.size()};
  std::memcpy(table_.get(), &record, sizeof(record));
  for (size_t i = 0; i < count; ++i) {
    copy_bytes(all_read_the_same ? longest : clip(parcels[i].outgoing, 0, record.stride),
               &table_[sizeof(Record) + i * record.stride]);
  }
  table_size_ = record.size;
}

void HostsTransport::append(const std::byte* records, size_t count) {
  size_t size = 0;
  while (count-- > 0) size += Record::at(records + size).size;
  std::memcpy(&table_[table_size_], records, size);
  table_size_ += size;
}

bool HostsTransport::test_step(std::span<Header> headers, std::span<Parcel> parcels) {
  if (!or_abandon([&] { return advance_step(); })) return false;
  read_table(headers, parcels);
  ++moves_;
  return true;
}

bool HostsTransport::advance_step() {
  const auto have_ended = [](const auto& transfers) {
    return std::ranges::all_of(transfers, &Transfer::test);
  };
  moves_ += near_.progress();
  if (phase_ == Phase::Collecting) {
    if (!have_ended(receives_)) return false;
    for (size_t i = 1; i < neighbours_.size(); ++i) append(receives_[i].bytes.data(), 1);
    leaders_.post([&](int /*leader*/) { return ConstBytes(table_.get(), table_size_); });
    phase_ = Phase::Swapping;
  }
  if (phase_ == Phase::Swapping) {
    poll_network();
    if (!leaders_.test()) return false;
    for (size_t i = 0; const int leader : leaders_.peers()) {
      append(leaders_.incoming(i++), placement_.members_on(placement_.host_of(leader)).size());
    }
    for (size_t i = 1; i < neighbours_.size(); ++i) {
      post(sends_[i].sending({neighbours_[i], Lane::Opening}, {table_.get(), table_size_}));
    }
    near_.progress();
    phase_ = Phase::Sharing;
  }
  return have_ended(sends_) && have_ended(receives_);
}

void HostsTransport::read_table(std::span<Header> headers, std::span<Parcel> parcels) const {
  const std::byte* at = is_leader() ? table_.get() : inbox_.get();
  for (int count = placement_.size(); count > 0; --count) {
    const Record record = Record::at(at);
    if (!headers.empty()) headers[record.member] = record.header;
    parcels[record.member].incoming = at + sizeof(Record) + size_t{record.stride} * rank_;
    at += record.size;
  }
}

template <class Call>
auto HostsTransport::locally(int peer, Call call) {
  try {
    const uint64_t before = messages_->moves();
    const auto result = call(placement_.local_rank(peer));
    moves_ += messages_->moves() - before;
    return result;
  } catch (const Disconnected& lost) {
    throw Disconnected(peer, lost.what());
  }
}

bool HostsTransport::send(int peer, const Envelope& envelope, ConstBytes payload,
                          bool is_receiving) {
  if (!is_near(peer)) return NetworkTransport::send(peer, envelope, payload, is_receiving);
  return locally(peer,
                 [&](int to) { return messages_->send(to, envelope, payload, is_receiving); });
}

const Envelope* HostsTransport::peek(int peer) {
  if (!is_near(peer)) return NetworkTransport::peek(peer);
  return locally(peer, [&](int from) { return messages_->peek(from); });
}

bool HostsTransport::receive(int peer, Bytes payload) {
  if (!is_near(peer)) return NetworkTransport::receive(peer, payload);
  return locally(peer, [&](int from) { return messages_->receive(from, payload); });
}

void HostsTransport::abandon() {
  messages_->abandon();
  network().abandon();
}

void HostsTransport::disconnect() {
  messages_->disconnect();
  network().disconnect();
}

void HostsTransport::close() {
  messages_->close();
  network().close();
}

}  // namespace dist_c10d
