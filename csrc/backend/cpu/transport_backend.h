#pragma once

#include "backend/cpu/executor.h"
#include "backend/cpu/mailbox.h"

namespace dist_c10d {

/// Our own backend for CPU tensors, over any transport.
class TransportBackend final : public CpuBackend {
 public:
  TransportBackend(std::shared_ptr<Transport> transport, Members members, int rank)
      : CpuBackend({.swaps_in_place = !transport->traits().hosts}, transport->traits().polling),
        transport_(std::move(transport)),
        members_(std::move(members)),
        executor_(*transport_, members_, rank),
        mailbox_(*transport_, members_, rank) {}
  /// The executor may own what the transport is moving.
  ~TransportBackend() override { transport_->stop(Stop::Abandon); }

  void post(const Collective& call) override { executor_.start(call); }
  bool advance_collective() override { return executor_.advance(); }
  bool awaits_members() const override { return executor_.is_opening(); }
  bool root_needed_gradient() const override { return executor_.root_needed_gradient(); }
  void post(Message& message, Messages& ended) override { mailbox_.post(message, ended); }
  void advance_messages(Messages& ended) override { mailbox_.advance(ended); }
  Attempt try_move(const Message& message) override { return mailbox_.try_move(message); }
  uint64_t moves() const override { return transport_->moves(); }
  Doorbell& doorbell() override { return transport_->doorbell(); }
  void before_sleep() override { transport_->before_sleep(); }

  void note_departure(int peer) override { mailbox_.note_departure(peer); }
  void abandon(Messages& ended) override {
    transport_->stop(Stop::Abandon);
    mailbox_.abandon(ended);
  }
  void interrupt() override { transport_->stop(Stop::Disconnect); }
  void close() override { transport_->stop(Stop::Close); }

 private:
  const std::shared_ptr<Transport> transport_;
  const Members members_;
  Executor executor_;
  Mailbox mailbox_;
};

}  // namespace dist_c10d
