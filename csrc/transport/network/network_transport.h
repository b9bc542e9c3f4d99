#pragma once

#include <array>
#include <list>
#include <vector>

#include "transport/network.h"

namespace dist_c10d {

/// What the transports over a network have in common: its lifetime, and messages. Their
/// destructors must `abandon` it, since it may be using their transfers.
class NetworkTransport : public Transport {
 public:
  NetworkTransport(std::unique_ptr<Network> network, int size)
      : network_(std::move(network)), peers_(size) {}

  bool send(int peer, const Envelope& envelope, ConstBytes payload, bool is_receiving) override;
  const Envelope* peek(int peer) override;
  bool receive(int peer, Bytes payload) override;

  Doorbell& doorbell() override { return network_->doorbell(); }
  void before_sleep() { network_->before_sleep(); }
  void abandon() override { network_->abandon(); }
  void disconnect() override { network_->disconnect(); }
  void close() override { network_->close(); }

  /// For work that has several transfers under way. If it throws, none is left to touch its bytes.
  template <class Work>
  auto or_abandon(Work work) {
    try {
      return work();
    } catch (...) {
      network_->abandon();
      throw;
    }
  }

 protected:
  Network& network() const { return *network_; }
  void poll_network() { moves_ += network_->progress(); }

 private:
  struct Peer {
    Envelope outgoing;
    Transfer envelope, sending, receiving;
    bool is_sending = false;
    bool is_receiving = false;
    /// The payloads of empty messages, going and coming.
    std::array<std::byte, 2> tokens{};
    std::list<Envelope> arrived;
  };

  /// Tests a message's payload, and clears `is_busy` once that has ended.
  bool finish(const Transfer& payload, bool& is_busy);

  const std::unique_ptr<Network> network_;
  std::vector<Peer> peers_;
  /// One receive takes the envelopes of all members, so that none needs a thread of its own.
  Transfer listener_;
  Envelope heard_;
};

}  // namespace dist_c10d
