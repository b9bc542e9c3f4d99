#include "transport/network/opening.h"

namespace dist_c10d {
namespace {

/// Its parcels follow it.
struct Record {
  Header header;
  /// The distance between the parcels for successive members; 0 if all read the same bytes.
  uint32_t stride = 0;
  /// With the parcels.
  uint32_t size = 0;

  static Record at(const std::byte* bytes) {
    Record record;
    std::memcpy(&record, bytes, sizeof(record));
    return record;
  }
};

}  // namespace

Opening::Opening(const Placement& placement, int rank, size_t record_bytes,
                 std::function<void(Transfer&)> post)
    : placement_(placement),
      rank_(rank),
      host_(placement.host_of(rank)),
      neighbours_(placement.members_on(host_)),
      post_(std::move(post)) {
  const size_t room = sizeof(Record) + record_bytes;
  if (!is_leader()) {
    local_.emplace_back(placement.hosts() * room, placement.size() * room);
    return;
  }
  for (int i = 0; i < 2 * placement.hosts(); ++i)
    hosts_.emplace_back(neighbours_.size() * room, placement.members_on(i / 2).size() * room);
  // They all get the same table, from the first one's outbox.
  for (size_t i = 1; i < neighbours_.size(); ++i)
    local_.emplace_back(i == 1 ? placement.size() * room : 0, placement.hosts() * room);
}

void Opening::file_record(const Exchange& exchange, int host, Table& table) const {
  const std::vector<int>& receivers = placement_.members_on(host);
  const auto [longest, is_common] = Outgoing(exchange.parcels, receivers, rank_);
  const size_t count = is_common ? 1 : receivers.size();
  Record record{exchange.headers[rank_], static_cast<uint32_t>(is_common ? 0 : longest.size()),
                static_cast<uint32_t>(sizeof(Record) + count * longest.size())};
  table.append(bytes_of(record));
  for (size_t i = 0; i < count; ++i) {
    const ConstBytes own = clip(exchange.parcels[receivers[i]].outgoing, 0, longest.size());
    copy_bytes(is_common ? longest : own, table.extend(longest.size()));
  }
}

ConstBytes Opening::read_records(const std::byte* records, int host, Exchange& exchange) const {
  const std::byte* at = records;
  for (const int member : placement_.members_on(host)) {
    const Record record = Record::at(at);
    exchange.headers[member] = record.header;
    if (member != rank_) {
      exchange.parcels[member].incoming =
          at + sizeof(Record) + size_t{record.stride} * placement_.local_rank(rank_);
    }
    at += record.size;
  }
  return {records, at};
}

void Opening::post(const Exchange& exchange) {
  ++round_;
  if (!is_leader()) {
    Link& leader = local_.front();
    leader.outbox.size = 0;
    for (int host = 0; host < placement_.hosts(); ++host)
      file_record(exchange, host, leader.outbox);
    post_(leader.send.sending({neighbours_.front(), Lane::Opening}, leader.outbox.filled()));
    post_(leader.receive.receiving({neighbours_.front(), Lane::Opening}, leader.inbox.room()));
    return;
  }
  for (int host = 0; host < placement_.hosts(); ++host) {
    Table& outbox = link_to_host(host, round_).outbox;
    outbox.size = 0;
    file_record(exchange, host, outbox);
  }
  for (size_t i = 1; Link& link : local_)
    post_(link.receive.receiving({neighbours_[i++], Lane::Opening}, link.inbox.room()));
  phase_ = Phase::Collecting;
  if (local_.empty()) swap_with_leaders();
}

/// Gloo sends nothing until it has heard of the receive. So a round's receives are posted during
/// the one before, or it would cross the network twice.
void Opening::post_receives(uint64_t round) {
  for (int host = 0; host < placement_.hosts(); ++host) {
    if (host == host_) continue;
    Link& link = link_to_host(host, round);
    const int leader = placement_.members_on(host).front();
    post_(link.receive.receiving({leader, Lane::Opening}, link.inbox.room()));
  }
}

void Opening::swap_with_leaders() {
  for (const Link& link : local_) {
    const std::byte* at = link.inbox.memory.get();
    for (int host = 0; host < placement_.hosts(); ++host) {
      const ConstBytes record(at, Record::at(at).size);
      link_to_host(host, round_).outbox.append(record);
      at += record.size();
    }
  }
  if (round_ == 1) post_receives(round_);
  // Before the sends, since a peer that has had its last bytes may be gone.
  post_receives(round_ + 1);
  // Each starts with the next host, so that they do not all turn to the first.
  for (int distance = 1; distance < placement_.hosts(); ++distance) {
    const int host = (host_ + distance) % placement_.hosts();
    Link& link = link_to_host(host, round_);
    const int leader = placement_.members_on(host).front();
    post_(link.send.sending({leader, Lane::Opening}, link.outbox.filled()));
  }
  phase_ = Phase::Swapping;
}

void Opening::share_with_neighbours(Exchange& exchange) {
  Table* table = local_.empty() ? nullptr : &local_.front().outbox;
  if (table) table->size = 0;
  for (int host = 0; host < placement_.hosts(); ++host) {
    const Link& link = link_to_host(host, round_);
    const ConstBytes records =
        read_records((host == host_ ? link.outbox : link.inbox).memory.get(), host, exchange);
    if (table) table->append(records);
  }
  for (size_t i = 1; Link& link : local_)
    post_(link.send.sending({neighbours_[i++], Lane::Opening}, table->filled()));
  phase_ = Phase::Sharing;
}

bool Opening::test(Exchange& exchange) {
  const auto has_ended = [](const Link& link) { return link.receive.test() && link.send.test(); };
  if (phase_ == Phase::Swapping) {
    // Each is tested, so that one that has failed is not hidden behind one that is late.
    bool have_ended = true;
    for (int host = 0; host < placement_.hosts(); ++host) {
      have_ended &= link_to_host(host, round_).receive.test();
      have_ended &= link_to_host(host, round_).send.test();
    }
    if (!have_ended) return false;
    share_with_neighbours(exchange);
  }
  if (!std::ranges::all_of(local_, has_ended)) return false;
  if (phase_ == Phase::Collecting) {
    swap_with_leaders();
    return false;
  }
  if (is_leader()) return true;
  const std::byte* at = local_.front().inbox.memory.get();
  for (int host = 0; host < placement_.hosts(); ++host)
    at += read_records(at, host, exchange).size();
  return true;
}

}  // namespace dist_c10d
