#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <shared_mutex>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "transport/network.h"

namespace dist_c10d {

/// Gloo's sends and receives. Its collectives are not used, because a wait inside one cannot be
/// ended: if a peer dies in the middle of a payload, it lasts until Gloo's timeout.
///
/// libtorch has no way to test a transfer, only to wait for it. So transfers stand in lines, and
/// each line has a thread that waits for them in turn.
class GlooNetwork final : public Network {
 public:
  GlooNetwork(c10::intrusive_ptr<c10d::Backend> gloo, std::shared_ptr<Doorbell> doorbell)
      : Network(std::move(doorbell)), gloo_(std::move(gloo)) {}

  void post(Transfer& transfer) override;
  void abandon() override;
  void disconnect() override;
  void close() override;

 private:
  /// Once its work is destroyed, Gloo touches none of a transfer's bytes.
  using Line = std::deque<std::pair<Transfer*, c10::intrusive_ptr<c10d::Work>>>;

  c10::intrusive_ptr<c10d::Work> start(const Transfer& transfer);
  Line& line_for(const Transfer& transfer);
  /// Until the line is empty.
  void serve(Line& line);

  c10::intrusive_ptr<c10d::Backend> gloo_;
  std::shared_mutex closing_;

  std::mutex mutex_;
  std::map<std::tuple<Lane, bool, int>, Line> lines_;
  std::atomic<bool> is_abandoned_ = false;
  std::atomic<int> threads_ = 0;
};

}  // namespace dist_c10d
