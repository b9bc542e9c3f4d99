#pragma once

#include <array>
#include <list>

#include "transport/network/opening.h"
#include "transport/network/ring_transfers.h"

namespace dist_c10d {

/// The base of the transports that reach other hosts. It makes exchanges and messages of a network
/// library's transfers, and uses shared memory within each host, if it is given any.
///
/// A subclass may end transfers on a thread of its own, and then rings the doorbell. Its destructor
/// must stop them, since that thread may be using the transfers of this class.
class NetworkTransport : public Transport {
 public:
  /// Two transports that join only this host's members, and ring the same doorbell. With one, a
  /// message that nobody has asked for would be in the way of collectives.
  struct SharedMemory {
    Placement placement;
    std::shared_ptr<Transport> messages;
    std::shared_ptr<Transport> transfers;
  };

  /// With `is_polled`, `poll` does the work, so it is worth calling again and again.
  NetworkTransport(std::shared_ptr<Doorbell> doorbell, bool is_polled)
      : doorbell_(std::move(doorbell)), is_polled_(is_polled) {}

  /// A send of a `Partial` or a `Payload` ends only once its receive has been posted. Except for
  /// messages, a transfer may be slow to end until the earlier ones of its lane and direction have.
  virtual void post_transfer(Transfer& transfer) = 0;
  /// Until this is called it carries only such transfers, with which to try its connections.
  void open(int rank, int size, Polling polling, std::optional<SharedMemory> shared);

  Traits traits() const final { return traits_; }
  void post(Exchange& exchange) final;
  void progress() final;
  bool test(Exchange& exchange) final;

  bool send(int peer, const Envelope& envelope, ConstBytes payload, bool is_receiving) final;
  const Envelope* peek(int peer) final;
  bool receive(int peer, Bytes payload) final;

  Doorbell& doorbell() final { return *doorbell_; }
  void stop(Stop manner) final;

 protected:
  /// Returns whether anything has moved.
  virtual bool poll() { return false; }
  /// Once abandoned, it ends all transfers, and later ones as they come.
  virtual void stop_transfers(Stop manner) = 0;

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

  bool is_near(int peer) const { return placement_->host_of(peer) == placement_->host_of(rank_); }
  /// Makes a call of `near_messages_`, which knows members by their local ranks.
  auto locally(int peer, auto call);
  /// By shared memory or by the network.
  void route(Transfer& transfer);
  /// Tests a message's payload, and clears `is_busy` once that has ended.
  bool finish(const Transfer& payload, bool& is_busy);

  const std::shared_ptr<Doorbell> doorbell_;
  const bool is_polled_;
  int rank_ = 0;
  Traits traits_;
  /// Without shared memory, each member counts as a host.
  std::optional<Placement> placement_;
  std::shared_ptr<Transport> near_messages_;
  std::optional<RingTransfers> near_transfers_;

  std::optional<Opening> opening_;
  /// For each member, room for a parcel that cannot go straight to its destination.
  std::unique_ptr<std::byte[]> inboxes_;

  std::vector<Peer> peers_;
  /// One receive takes the envelopes of all members, so that none needs a thread of its own.
  Transfer listener_;
  Envelope heard_;
};

}  // namespace dist_c10d
