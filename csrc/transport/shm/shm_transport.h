#pragma once

#include <array>
#include <atomic>
#include <memory>

#include "transport/shm/layout.h"
#include "transport/shm/segment.h"
#include "transport/shm/uncached_copy.h"
#include "transport/transport.h"

namespace dist_c10d {

/// Moves bytes through a segment that all members have mapped.
class ShmTransport final : public Transport {
 public:
  struct Options {
    /// There are more members than cores, so spinning would only keep the awaited one from running.
    bool crowded = false;
    /// From this size on, a write over what this member itself wrote last goes around the cache.
    size_t uncached_from = least_uncached_bytes();
    /// Called now and then during a long wait, which it may end by throwing.
    void (*while_asleep)() = [] {};
  };

  /// `segment` has `Layout(size).total_bytes()`.
  ShmTransport(std::shared_ptr<Segment> segment, int rank, int size, Options options);

  Traits traits() const override;
  Ticks open(std::span<Header> headers, std::span<Parcel> parcels) override;
  void step(std::span<Parcel> parcels) override;
  bool use_idle_moments(const std::function<void()>& chore) override {
    chore_ = chore;
    return true;
  }
  void write(int peer, ConstBytes bytes) override;
  void read(int peer, Bytes bytes) override;
  void interrupt() override;
  void disconnect() override { close(); }
  void close() override;

 private:
  void publish(const Header& header, std::span<const Parcel> parcels);
  /// Copies into this step's slot.
  void fill(std::byte* to, ConstBytes bytes);
  Ticks collect(std::span<Parcel> parcels);
  /// Waits for `peer` to make `ready` true. Returns the time waited, if that was not brief.
  template <class Ready>
  Ticks await(int peer, Doorbell& bell, Ready ready);
  void ring_all_bells();

  std::shared_ptr<Segment> segment_;
  const Layout layout_;
  const int rank_;
  const int size_;
  const Options options_;
  std::function<void()> chore_ = [] {};
  uint32_t step_ = 0;
  /// For the slots of even and of odd steps: whether its last large parcel came from the peer.
  std::array<bool, 2> has_read_slot_{};
  std::atomic<bool> interrupted_ = false;
};

}  // namespace dist_c10d
