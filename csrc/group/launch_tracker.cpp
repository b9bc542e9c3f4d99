#include "group/launch_tracker.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "backend/streams.h"
#include "base/background.h"
#include "base/text.h"
#include "base/timing.h"
#include "base/wire.h"

namespace dist_c10d {

LaunchTracker::LaunchTracker(std::shared_ptr<Watch> watch, std::shared_ptr<GpuBackend> backend)
    : watch_(std::move(watch)),
      backend_(std::move(backend)),
      ledger_(backend_->ledger()),
      replays_(std::make_shared<ReplayWatch>(watch_)) {
  ledger_.start([watch = watch_](int peer, const LaunchFrame& frame) {
    watch->send_launch_frame(peer, encode(frame));
  });
}

void LaunchTracker::receive(int peer, std::string_view bytes) {
  const auto frame = decode<LaunchFrame>(bytes);
  try {
    const bool is_of_replays = frame.type >= LaunchFrame::Type::AreYouReplaying;
    is_of_replays ? replays_->receive(peer, frame) : ledger_.receive(peer, frame);
  } catch (const Error& error) {
    watch_->fail({error.kind(), error.detail()});
  }
}

void LaunchTracker::begin() {
  const MutexLock lock(mutex_);
  ++begun_;
  if (!is_polled_) run_in_background([self = shared_from_this()] { self->poll_while_pending(); });
  is_polled_ = true;
}

void LaunchTracker::add(std::shared_ptr<Launch> launch) {
  const MutexLock lock(mutex_);
  --begun_;
  if (!launch) return;
  // Again, now that CUDA and NCCL are up: handlers run newest first, and ours must precede theirs.
  [[maybe_unused]] static const int kEndsGroupsFirst = std::atexit(embedding::prepare_for_exit);
  if (launch->peer == GpuBackend::kEveryone) last_collective_ = launch;
  pending_[launch->peer].push_back(std::move(launch));
}

void LaunchTracker::poll_while_pending() {
  for (bool is_pending = true; is_pending;) {
    poll();
    std::this_thread::sleep_for(timing::kLaunchPollInterval);
    const MutexLock lock(mutex_);
    is_pending = is_polled_ = begun_ != 0 || !pending_.empty();
  }
  ledger_.advance();  // For calls that were captured since.
}

void LaunchTracker::note_passed() {
  for (const auto& [peer, launches] : pending_) {
    const auto first = std::ranges::partition_point(launches, &Launch::is_passed);
    auto next = first;
    for (; next != launches.end() && is_reached(*(*next)->end); ++next) (*next)->is_passed = true;
    backend_->check_launched(peer, launches.front()->stream.device());
    // Only a member that has failed aborts its kernels, so this comes after the events.
    if (next != first && !watch_->has_failed()) ledger_.note_finished(next[-1]->position);
  }
}

bool LaunchTracker::is_sound(const Launch& launch) const {
  // Two members whose relay has left can confirm nothing, but may go on with their messages.
  return launch.is_passed && !watch_->is_in_doubt(launch.alarm) &&
         (ledger_.is_confirmed(launch.position) ||
          (launch.peer >= 0 && watch_->has_lost_relay(launch.peer)));
}

void LaunchTracker::poll() {
  ledger_.advance();  // First, since CUDA's calls may block.
  Launches ended;
  MutexLock lock(mutex_);
  try {
    if (!watch_->has_failed()) note_passed();
  } catch (const GpuBackend::Fault& fault) {
    ledger_.advance();  // A mismatch may explain it.
    watch_->fail_for_fault(fault, fault.kind);
  } catch (const std::exception& error) {
    watch_->fail(watch_->own_failure(error));
  }
  const auto is_passed = [](const auto& entry) { return entry.second.front()->is_passed; };
  if (std::ranges::any_of(pending_, is_passed)) {
    ledger_.advance();
    watch_->catch_up();
  }
  const bool has_failed = watch_->has_failed();
  for (auto& [peer, launches] : pending_) {
    for (; !launches.empty() && (has_failed || is_sound(*launches.front())); launches.pop_front())
      ended.push_back(std::move(launches.front()));
  }
  std::erase_if(pending_, [](const auto& entry) { return entry.second.empty(); });
  for (const auto& launch : ended) {
    launch->error = watch_->end_launch(launch->alarm);
    if (launch->error && (!launch->is_optional || launch->error->kind == ErrorKind::Mismatch))
      has_spoilt_a_launch_ = true;
  }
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
