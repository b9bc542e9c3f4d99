#include "backend/c10d/communicators.h"

#include <c10/core/StreamGuard.h>

#include "backend/backend.h"
#include "backend/streams.h"
#include "base/background.h"
#include "base/text.h"
#include "base/timing.h"

namespace dist_c10d {

Communicators::Communicators(CommunicatorFactory factory, Members members, int rank,
                             bool high_priority_stream)
    : factory_(std::move(factory)),
      members_(std::move(members)),
      rank_(rank),
      high_priority_stream_(high_priority_stream) {}

c10::Stream Communicators::stream(int peer, c10::Device device) {
  const Key key(peer, device.index());
  const MutexLock lock(mutex_);
  if (!streams_.contains(key)) streams_.emplace(key, borrow_stream(device, high_priority_stream_));
  return streams_.at(key);
}

std::shared_ptr<Communicator> Communicators::find(int peer, c10::Device device) {
  const MutexLock lock(mutex_);
  const auto found = connected_.find({peer, device.index()});
  return found == connected_.end() ? nullptr : found->second;
}

std::optional<c10::Device> Communicators::first_device() {
  const MutexLock lock(mutex_);
  return first_device_;
}

Team Communicators::team_with(int peer, c10::Device device) {
  const bool is_pair = peer != GpuBackend::kEveryone;
  const std::vector<int> ranks = is_pair ? std::vector{std::min(rank_, peer), std::max(rank_, peer)}
                                         : all_ranks(static_cast<int>(members_.size()));
  Team team{is_pair ? join(ranks, "-") : "all", is_pair ? rank_ > peer : rank_,
            c10::fmap(ranks, [&](int rank) { return members_[rank].global_rank; }),
            stream(peer, device), high_priority_stream_};
  const MutexLock lock(mutex_);
  // The members number their devices differently, but take up new ones in step.
  team.name += concat(".", teams_made_[peer]++);
  if (!first_device_) first_device_ = device;
  return team;
}

std::shared_ptr<Communicator> Communicators::connect(int peer, c10::Device device,
                                                     const std::function<void()>& check_group) {
  const auto task = [self = shared_from_this(), peer, team = team_with(peer, device)] {
    const auto check_wanted = [&] {
      if (self->has_ended_) throw Aborted("the backend was shut down");
    };
    const c10::StreamGuard on_device(team.stream);
    auto made = self->factory_(team, Deadline(kLongestTimeout, check_wanted));
    MutexLock lock(self->mutex_);
    if (!self->has_ended_) return self->connected_[{peer, team.stream.device_index()}] = made;
    lock.unlock();
    made->abort();
    return made;
  };
  try {
    return call_abandonably(Deadline(kLongestTimeout, check_group), task).value();
  } catch (const SharedGpu&) {
    if (peer == GpuBackend::kEveryone) members_share_a_gpu_ = true;
    throw;
  }
}

void Communicators::end_all(void (Communicator::*end)()) {
  MutexLock lock(mutex_);
  has_ended_ = true;
  const auto connected = std::exchange(connected_, {});
  lock.unlock();

  // Side by side, since one may wait for kernels that are queued behind another's.
  const auto awaited = std::make_shared<WaitGroup>();
  for (const auto& [key, communicator] : connected) {
    const int weight = communicator->is_in_graphs ? 0 : 1;
    awaited->add(weight);
    run_in_background_or_here([communicator, end, awaited, weight] {
      try {
        (*communicator.*end)();
      } catch (const std::exception& error) {
        TORCH_WARN("dist_c10d: could not end a communicator: ", message_of(error));
      }
      awaited->add(-weight);
    });
  }
  awaited->wait_for(timing::kTimeToEndCommunicators);
}

void Communicators::abort() { end_all(&Communicator::abort); }

void Communicators::close() {
  end_all(&Communicator::shutdown);
  const MutexLock lock(mutex_);
  for (const auto& [key, stream] : std::exchange(streams_, {})) {
    return_stream(stream, high_priority_stream_);
  }
}

}  // namespace dist_c10d
