#include "group/launch_tracker.h"

#include <thread>
#include <utility>

#include "backend/streams.h"
#include "base/background.h"
#include "base/limits.h"
#include "base/text.h"
#include "base/timing.h"

namespace dist_c10d {

void LaunchTracker::add(std::shared_ptr<Launch> launch) {
  // Again, now that CUDA is up: handlers run newest first, and ours needs CUDA's not to have.
  [[maybe_unused]] static const int kEndsGroupsFirst = std::atexit(embedding::prepare_for_exit);
  const MutexLock lock(mutex_);
  if (launch->peer == GpuBackend::kEveryone) last_collective_ = launch;
  pending_[launch->peer].push_back(std::move(launch));
  if (!is_polled_) run_in_background([self = shared_from_this()] { self->poll_while_pending(); });
  is_polled_ = true;
}

void LaunchTracker::poll_while_pending() {
  while (true) {
    std::this_thread::sleep_for(timing::kLaunchPollInterval);
    poll();
    const MutexLock lock(mutex_);
    is_polled_ = !pending_.empty();
    if (!is_polled_) return;
  }
}

void LaunchTracker::take_passed(Launches& passed) {
  for (auto& [peer, launches] : pending_) {
    const c10::Device device = launches.front()->stream.device();
    while (!launches.empty() && is_reached(*launches.front()->end) &&
           !watch_->is_in_doubt(launches.front()->alarm)) {
      passed.push_back(std::move(launches.front()));
      launches.pop_front();
    }
    backend_->check_launched(peer, device);
  }
}

void LaunchTracker::poll() {
  Launches ended;
  MutexLock lock(mutex_);
  try {
    if (!watch_->has_failed()) take_passed(ended);
  } catch (const GpuBackend::Fault& fault) {
    watch_->fail_for_fault(symptom_of(fault, *watch_));
  } catch (const std::exception& error) {
    watch_->fail(symptom_of({ErrorKind::Aborted, message_of(error)}, *watch_));
  }
  if (!ended.empty()) watch_->catch_up();
  const bool has_failed = watch_->has_failed();
  std::erase_if(pending_, [&](const auto& entry) {
    if (has_failed) ended.insert(ended.end(), entry.second.begin(), entry.second.end());
    return has_failed || entry.second.empty();
  });
  for (const auto& launch : ended) launch->error = watch_->end_launch(launch->alarm);
  lock.unlock();

  for (const auto& launch : ended) {
    std::exchange(launch->on_end, nullptr)(launch->error);
    launch->has_ended = true;
  }
}

void LaunchTracker::wait(const Launch& launch) {
  Deadline(kLongestTimeout).poll_until([&] {
    if (!launch.has_ended) poll();
    return launch.has_ended.load();
  });
}

void LaunchTracker::wait_for_collectives() {
  MutexLock lock(mutex_);
  const auto last = last_collective_.lock();
  lock.unlock();
  if (!last) return;
  wait(*last);
  if (last->error) throw_error(last->error->kind, last->error->detail);
}

}  // namespace dist_c10d
