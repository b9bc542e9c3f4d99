#include "membership/monitor.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>

#include "base/background.h"
#include "base/process.h"
#include "membership/status.h"
#include "membership/watch.h"

namespace dist_c10d {
namespace {

enum class Source : uint8_t { Wake, Status, Links };

void subscribe(const Descriptor& epoll, const Descriptor& descriptor, Source source) {
  epoll_event event{.events = EPOLLIN | EPOLLET, .data = {.u32 = static_cast<uint32_t>(source)}};
  if (!epoll || !descriptor ||
      (epoll_ctl(epoll.get(), EPOLL_CTL_ADD, descriptor.get(), &event) != 0 && errno != EEXIST)) {
    throw Unavailable(system_error_text("cannot watch the group's members"));
  }
}

}  // namespace

Monitor& Monitor::instance() { return process_singleton<Monitor>(); }

void Monitor::add(const std::shared_ptr<Watch>& watch) {
  const std::lock_guard lock(mutex_);
  if (!running_) {
    epoll_ = Descriptor(epoll_create1(EPOLL_CLOEXEC));
    wake_ = Descriptor(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    subscribe(epoll_, wake_, Source::Wake);
    status_ = listen_for_status();
    if (status_) subscribe(epoll_, status_, Source::Status);
    run_in_background([this] { run(); });
    running_ = true;
  }
  watches_.emplace(watch->id(), watch);
}

void Monitor::listen_to_links() {
  const std::lock_guard lock(mutex_);
  subscribe(epoll_, Channel::news(), Source::Links);
}

void Monitor::remove(const Watch& watch) {
  const std::lock_guard lock(mutex_);
  if (watches_.erase(watch.id()) != 0 && watches_.empty()) eventfd_write(wake_.get(), 1);
}

std::vector<std::shared_ptr<Watch>> Monitor::all() {
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<Watch>> watches;
  watches.reserve(watches_.size());
  for (const auto& [id, watch] : watches_) watches.push_back(watch);
  return watches;
}

void Monitor::run() {
  std::array<epoll_event, 3> events;
  std::vector<std::shared_ptr<Watch>> due;
  for (auto next_tick = Clock::now();; due.clear()) {
    const int count = epoll_wait(epoll_.get(), events.data(), events.size(), kWaitSlice.count());
    for (int i = 0; i < count; ++i) {
      const auto source = static_cast<Source>(events[i].data.u32);
      if (source == Source::Status) answer_status(status_, all());
      if (source == Source::Links) Channel::read_links();
    }

    {
      const std::lock_guard lock(mutex_);
      if (watches_.empty()) {
        epoll_.close();
        wake_.close();
        status_.close();
        running_ = false;
        return;
      }
      for (const auto& [id, watch] : watches_) due.push_back(watch);
    }
    // With no event too, since other threads also read the links.
    for (const auto& watch : due) watch->read_notices();
    const auto now = Clock::now();
    if (now < next_tick) continue;
    for (const auto& watch : due) watch->tick();
    // A tick visits every pending call, so with very many it must come less often.
    constexpr int kRestPerWork = 50;
    next_tick = now + std::clamp<Clock::duration>(kRestPerWork * (Clock::now() - now),
                                                  kWaitSlice / 2, 5 * kWaitSlice);
  }
}

}  // namespace dist_c10d
