#pragma once

#include <map>

#include "backend/c10d/capabilities.h"
#include "backend/c10d/communicator.h"
#include "base/member.h"
#include "base/mutex.h"
#include "base/waiting.h"

namespace dist_c10d {

/// What a `CommunicatorFactory` throws, on each member of the team, if two of them are on one GPU.
struct SharedGpu : Unavailable {
  using Unavailable::Unavailable;
};

/// It runs in the background, and is left to run on if the group fails.
using CommunicatorFactory =
    std::function<std::shared_ptr<Communicator>(const Team&, const Deadline&)>;

/// The communicators and streams of a group on GPUs, each made at its first use. Collectives have
/// one of each, and so do the messages with each peer. So a message needs no third member, holds up
/// nothing but its own pair, and meets its other end whether or not that is part of a batch.
class Communicators : public std::enable_shared_from_this<Communicators> {
 public:
  Communicators(CommunicatorFactory factory, Members members, int rank, bool high_priority_stream);

  /// `peer` is a group rank, or `kEveryone`.
  c10::Stream stream(int peer, c10::Device device);
  /// Null until it is connected.
  std::shared_ptr<Communicator> find(int peer, c10::Device device);
  /// Waits for the others. `check_group` throws if there is no point in that.
  std::shared_ptr<Communicator> connect(int peer, c10::Device device,
                                        const std::function<void()>& check_group);
  std::optional<c10::Device> first_device();
  bool members_share_a_gpu() const { return members_share_a_gpu_; }

  /// These wait for a limited time, after which the communicators end in the background.
  void abort();
  void close();

 private:
  using Key = std::pair<int, c10::DeviceIndex>;

  Team team_with(int peer, c10::Device device);
  void end_all(void (Communicator::*end)());

  const CommunicatorFactory factory_;
  const Members members_;
  const int rank_;
  const bool high_priority_stream_;

  Mutex mutex_;
  std::map<Key, c10::Stream> streams_ GUARDED_BY(mutex_);
  std::map<Key, std::shared_ptr<Communicator>> connected_ GUARDED_BY(mutex_);
  std::map<int, int> teams_made_ GUARDED_BY(mutex_);
  std::optional<c10::Device> first_device_ GUARDED_BY(mutex_);
  std::atomic<bool> has_ended_ = false;
  std::atomic<bool> members_share_a_gpu_ = false;
};

}  // namespace dist_c10d
