#pragma once

#include <deque>
#include <map>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "base/mutex.h"
#include "transport/network/network_transport.h"

namespace dist_c10d {

/// Gloo's sends and receives. Its collectives are not used, because a wait inside one cannot be
/// ended: if a peer dies in the middle of a payload, it lasts until Gloo's timeout.
///
/// libtorch has no way to test a transfer, only to wait for it. So transfers stand in lines, and
/// each line has a thread that waits for them in turn.
class GlooTransport final : public NetworkTransport {
 public:
  GlooTransport(c10::intrusive_ptr<c10d::Backend> gloo, std::shared_ptr<Doorbell> doorbell)
      : NetworkTransport(std::move(doorbell), /*is_polled=*/false), gloo_(std::move(gloo)) {}
  ~GlooTransport() override { end_transfers(); }

  void post_transfer(Transfer& transfer) override;

 private:
  /// Once its work is destroyed, Gloo touches none of a transfer's bytes.
  using Line = std::deque<std::pair<Transfer*, c10::intrusive_ptr<c10d::Work>>>;

  c10::intrusive_ptr<c10d::Work> start(const Transfer& transfer);
  Line& line_for(const Transfer& transfer) REQUIRES(mutex_);
  /// Until the line is empty.
  void serve(Line& line);
  void stop_transfers(Stop manner) override;
  void end_transfers();
  void close_connections();

  /// Held to close the connections, and to let go of Gloo. No transfer starts after that.
  Mutex closing_;
  c10::intrusive_ptr<c10d::Backend> gloo_;

  Mutex mutex_;
  std::map<std::tuple<Lane, bool, int>, Line> lines_ GUARDED_BY(mutex_);
  std::atomic<bool> is_abandoned_ = false;
  std::atomic<int> threads_ = 0;
};

}  // namespace dist_c10d
