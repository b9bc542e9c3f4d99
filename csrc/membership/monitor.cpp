#include "membership/monitor.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <array>

#include "base/background.h"
#include "base/process.h"
#include "membership/status.h"
#include "membership/watch.h"

namespace dist_c10d {
namespace {

// A link's key has a watch's id, which is never 0, in its upper half.
constexpr uint64_t kWakeKey = 0;
constexpr uint64_t kStatusKey = 1;

void subscribe(const Descriptor& epoll, const Descriptor& source, uint64_t key) {
  epoll_event event{.events = EPOLLIN | EPOLLET, .data = {.u64 = key}};
  if (!epoll || !source || epoll_ctl(epoll.get(), EPOLL_CTL_ADD, source.get(), &event) != 0) {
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
    subscribe(epoll_, wake_, kWakeKey);
    status_ = listen_for_status();
    if (status_) subscribe(epoll_, status_, kStatusKey);
    run_in_background([this] { run(); });
    running_ = true;
  }
  watches_.emplace(watch->id(), watch);
}

void Monitor::listen(const Watch& watch, int peer, const Descriptor& socket) {
  const std::lock_guard lock(mutex_);
  subscribe(epoll_, socket, uint64_t{watch.id()} << 32 | static_cast<uint32_t>(peer));
}

void Monitor::remove(const Watch& watch) {
  const std::lock_guard lock(mutex_);
  if (watches_.erase(watch.id()) != 0 && watches_.empty()) eventfd_write(wake_.get(), 1);
}

std::shared_ptr<Watch> Monitor::find(uint32_t id) {
  const std::lock_guard lock(mutex_);
  const auto found = watches_.find(id);
  return found == watches_.end() ? nullptr : found->second;
}

std::vector<std::shared_ptr<Watch>> Monitor::all() {
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<Watch>> watches;
  watches.reserve(watches_.size());
  for (const auto& [id, watch] : watches_) watches.push_back(watch);
  return watches;
}

void Monitor::run() {
  std::array<epoll_event, 64> events;
  std::vector<std::shared_ptr<Watch>> due;
  for (auto next_tick = Clock::now();; due.clear()) {
    const int count = epoll_wait(epoll_.get(), events.data(), events.size(), kWaitSlice.count());
    for (int i = 0; i < count; ++i) {
      const uint64_t key = events[i].data.u64;
      if (key == kStatusKey) answer_status(status_, all());
      if (const auto watch = find(key >> 32)) watch->read_link(static_cast<int>(key & UINT32_MAX));
    }

    const auto now = Clock::now();
    {
      const std::lock_guard lock(mutex_);
      if (watches_.empty()) {
        epoll_.close();
        wake_.close();
        status_.close();
        running_ = false;
        return;
      }
      if (now < next_tick) continue;
      for (const auto& [id, watch] : watches_) due.push_back(watch);
    }
    next_tick = now + kWaitSlice / 2;
    for (const auto& watch : due) watch->tick();
  }
}

}  // namespace dist_c10d
