#pragma once

#include <deque>
#include <memory>
#include <shared_mutex>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "transport/gloo/completions.h"
#include "transport/transport.h"

namespace dist_c10d {

/// Steps and messages as Gloo's sends and receives. A step is what Gloo's own all-to-all does, but
/// a wait inside one of its collectives cannot be ended: if a peer dies in the middle of a payload,
/// it lasts until Gloo's timeout. A wait for a send or a receive can be aborted at any time.
class GlooTransport final : public Transport {
 public:
  GlooTransport(c10::intrusive_ptr<c10d::Backend> gloo, int rank, int size);
  ~GlooTransport() override { completions_.abort(); }

  Traits traits() const override {
    return {.opening_bytes = opening_bytes_, .step_bytes = step_bytes_, .pays_per_receiver = true};
  }

  void post_step(std::span<Header> headers, std::span<Parcel> parcels) override;
  bool test_step(std::span<Header> headers, std::span<Parcel> parcels) override;
  bool send(int peer, const Envelope& envelope, ConstBytes payload, bool is_receiving) override;
  const Envelope* peek(int peer) override;
  bool receive(int peer, Bytes payload) override;

  Doorbell& doorbell() override { return completions_.doorbell(); }
  void abandon() override { completions_.abort(); }
  void disconnect() override;
  void close() override;

 private:
  enum class Tag : uint8_t { Step, Envelope, Payload, NeverSent };

  struct Peer {
    Batch sending;
    Envelope outgoing;
    Batch receiving;
    /// The payloads of empty messages, going and coming.
    std::array<std::byte, 2> tokens{};
    /// Under `envelopes_mutex_`.
    std::deque<Envelope> envelopes;
  };

  void post_send(Batch& batch, int peer, Tag tag, ConstBytes bytes);
  void post_receive(Batch& batch, int peer, Tag tag, Bytes bytes);
  bool test(Batch& batch);
  /// Takes the envelopes of all members, so that pending receives need no thread each.
  void listen();
  std::byte* inbox(int peer) const;

  c10::intrusive_ptr<c10d::Backend> gloo_;
  std::shared_mutex closing_;
  const int rank_;
  const int size_;
  const size_t opening_bytes_;
  const size_t step_bytes_;
  std::unique_ptr<std::byte[]> inboxes_;
  std::unique_ptr<std::byte[]> outboxes_;

  Batch step_;
  std::vector<Peer> peers_;
  std::mutex envelopes_mutex_;
  std::optional<std::string> listener_failure_;
  Completions completions_;
};

}  // namespace dist_c10d
