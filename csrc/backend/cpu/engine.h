#pragma once

#include <vector>

#include "backend/backend.h"
#include "backend/cpu/mailbox.h"
#include "base/member.h"
#include "transport/transport.h"

namespace dist_c10d {

/// The CPU backend, over either transport. It owns the algorithms, the check that members agree,
/// and the arithmetic, so shared memory and Gloo give the same bits and the same errors.
class Engine final : public Backend {
 public:
  Engine(std::unique_ptr<Transport> transport, Members members, int rank);

  Ticks run(const Collective& call) override;
  bool use_idle_moments(const std::function<void()>& chore) override {
    return transport_->use_idle_moments(chore);
  }
  void post(const Message& message, MessageCallback done) override {
    mailbox_.post(message, std::move(done));
  }
  std::optional<int> try_transfer(const Message& message) override {
    return mailbox_.try_transfer(message);
  }
  void finish_sending() override { mailbox_.finish_sending(); }
  void interrupt() override {
    transport_->interrupt();
    transport_->disconnect();
  }
  void close() override;

 private:
  /// Every member sends each block straight to its receiver, a chunk per step.
  void run_directly(const Collective& call);
  /// For a tensor that several members want, or that several contribute to. Each member takes on
  /// a slice, and then passes it to the others, so that none sends more than in a ring.
  void run_in_slices(const Collective& call, size_t total);
  bool gains_from_slices(Primitive primitive, size_t total) const;

  /// Exchanges and compares headers along with the first parcels. Returns the longest block.
  size_t open(const Collective& call);
  [[noreturn]] void explain_mismatch(const Collective& call);
  /// Combines `own` with the last step's incoming bytes.
  void reduce_incoming(const Collective& call, const std::byte* own, Bytes result);
  /// Copies the last step's incoming bytes to their destinations, unless they are there.
  void deliver_incoming();

  std::unique_ptr<Transport> transport_;
  const Transport::Traits limits_;
  const Members members_;
  const int rank_;
  const int size_;
  Mailbox mailbox_;

  // Reused from call to call, so that none allocates.
  std::vector<Header> headers_;
  std::vector<Parcel> parcels_;
  std::vector<const std::byte*> operands_;
  std::vector<std::byte> spare_slice_;
  Ticks waited_ = 0;
};

}  // namespace dist_c10d
