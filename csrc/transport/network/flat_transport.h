#pragma once

#include "transport/network/exchange.h"
#include "transport/network/network_transport.h"

namespace dist_c10d {

/// The network between every pair of members.
class FlatTransport final : public NetworkTransport {
 public:
  FlatTransport(std::unique_ptr<Network> network, int rank, int size, Polling polling);
  ~FlatTransport() override { network().abandon(); }

  Traits traits() const override { return traits_; }
  void post_step(std::span<Header> headers, std::span<Parcel> parcels) override;
  bool test_step(std::span<Header> headers, std::span<Parcel> parcels) override;

 private:
  void post_opening(const Header& header, std::span<const Parcel> parcels);
  bool test_opening(std::span<Header> headers, std::span<Parcel> parcels);
  void post_later_step(std::span<Parcel> parcels);
  bool test_later_step() const;

  const int rank_;
  const Traits traits_;
  Exchange opening_;
  /// For each member: an outbox for the opening step, and an inbox for the later ones.
  std::unique_ptr<std::byte[]> outboxes_;
  std::unique_ptr<std::byte[]> inboxes_;
  /// By group rank.
  std::vector<Transfer> sends_;
  std::vector<Transfer> receives_;
};

}  // namespace dist_c10d
