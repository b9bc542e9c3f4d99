#pragma once

#include "membership/placement.h"
#include "transport/network/exchange.h"
#include "transport/network/neighbours.h"
#include "transport/network/network_transport.h"

namespace dist_c10d {

/// Shared memory inside each host, and the network between them. Messages and transfers go straight
/// to their receivers. Steps go through the hosts' leaders, and are for what is small: each member
/// files a record of its header and parcels, the leaders swap their hosts' records, and every
/// member gets them all.
class HostsTransport final : public NetworkTransport {
 public:
  /// Two transports that join only this host's members, and ring the network's doorbell. With one,
  /// a message that nobody has asked for would be in the way of collectives.
  struct Local {
    std::shared_ptr<Transport> messages;
    std::shared_ptr<Transport> transfers;
  };

  HostsTransport(Local local, std::unique_ptr<Network> network, Placement placement, int rank,
                 Polling polling);
  ~HostsTransport() override { network().abandon(); }

  /// Its sizes hold if all parcels are the same bytes, and else are for all parcels together.
  Traits traits() const override {
    return {.opening_bytes = record_bytes_, .step_bytes = record_bytes_, .polling = polling_};
  }
  void post_step(std::span<Header> headers, std::span<Parcel> parcels) override;
  bool test_step(std::span<Header> headers, std::span<Parcel> parcels) override;

  bool send(int peer, const Envelope& envelope, ConstBytes payload, bool is_receiving) override;
  const Envelope* peek(int peer) override;
  bool receive(int peer, Bytes payload) override;

  void abandon() override;
  void disconnect() override;
  void close() override;

  const Placement& placement() const { return placement_; }
  /// As a network's, but to any member.
  void post(Transfer& transfer);
  void progress();

 private:
  enum class Phase : uint8_t { Collecting, Swapping, Sharing };

  bool is_near(int peer) const { return placement_.host_of(peer) == placement_.host_of(rank_); }
  bool is_leader() const { return rank_ == neighbours_.front(); }
  /// Makes a call of `messages_`, which knows members by their local ranks.
  template <class Call>
  auto locally(int peer, Call call);

  void file_record(const Header& header, std::span<const Parcel> parcels);
  /// Adds this many records, which follow each other, to `table_`.
  void append(const std::byte* records, size_t count);
  /// True once the table is whole.
  bool advance_step();
  void read_table(std::span<Header> headers, std::span<Parcel> parcels) const;

  const Placement placement_;
  const int rank_;
  /// The members of this host.
  const std::vector<int>& neighbours_;
  const Polling polling_;
  const size_t record_bytes_;
  const std::shared_ptr<Transport> messages_;
  Neighbours near_;

  Phase phase_ = Phase::Sharing;
  Exchange leaders_;
  /// The step's records, this member's first.
  std::unique_ptr<std::byte[]> table_;
  size_t table_size_ = 0;
  /// A leader has room here for each neighbour's record. The others have it for the whole table.
  std::unique_ptr<std::byte[]> inbox_;
  /// With the leader or, for a leader, with each neighbour. By local rank.
  std::vector<Transfer> sends_;
  std::vector<Transfer> receives_;
};

}  // namespace dist_c10d
