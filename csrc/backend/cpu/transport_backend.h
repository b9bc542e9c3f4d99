#pragma once

#include "backend/cpu/mailbox.h"
#include "backend/cpu/schedule.h"

namespace dist_c10d {

/// Our own backend for CPU tensors, over any transport.
class TransportBackend final : public CpuBackend {
 public:
  TransportBackend(std::unique_ptr<Transport> transport, Members members, int rank)
      : CpuBackend({.swaps_in_place = true}, transport->traits().polling),
        transport_(std::move(transport)),
        members_(std::move(members)),
        schedule_(*transport_, members_, rank),
        mailbox_(*transport_, members_, rank) {}

  void post(const Collective& call) override { schedule_.start(call); }
  bool advance_collective() override { return schedule_.advance(); }
  bool awaits_members() const override { return schedule_.is_opening(); }
  void post(Message& message, Messages& ended) override { mailbox_.post(message, ended); }
  void advance_messages(Messages& ended) override { mailbox_.advance(ended); }
  uint64_t moves() const override { return transport_->moves(); }
  Doorbell& doorbell() override { return transport_->doorbell(); }

  void note_departure(int peer) override { mailbox_.note_departure(peer); }
  void abandon(Messages& ended) override {
    transport_->abandon();
    mailbox_.abandon(ended);
  }
  void interrupt() override { transport_->disconnect(); }
  void close() override { transport_->close(); }

 private:
  const std::unique_ptr<Transport> transport_;
  const Members members_;
  Schedule schedule_;
  Mailbox mailbox_;
};

}  // namespace dist_c10d
