// The monitor thread, and the socket on which `dist-c10d status` reaches it.
#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <array>

#include "base/background.h"
#include "base/process.h"
#include "common/programs.h"
#include "membership/watch.h"

namespace dist_c10d {
namespace {

using Watches = std::vector<std::shared_ptr<Watch>>;
enum Source : uint8_t { Wake, Status, Links };

/// What the thread sleeps on.
struct Sources {
  Sources() {
    subscribe(epoll, wake.get(), EPOLLIN, Wake);
    if (status) subscribe(epoll, status.get(), EPOLLIN, Status);
  }

  const Descriptor epoll{epoll_create1(EPOLL_CLOEXEC)};
  const Descriptor wake{eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
  const Descriptor status =
      listen_on(Address::local(concat(status_socket_prefix(), getpid(), ".", hex(random_id()))));
};

struct Monitor {
  /// Oldest first.
  Watches watches;
  /// Null while the thread is not running.
  std::shared_ptr<const Sources> sources;
};

Locked<Monitor> monitor() { return process_singleton<Synchronized<Monitor>>().lock(); }

/// If there are none, the thread must end.
bool list_watches(Watches& watches) {
  const auto state = monitor();
  watches = state->watches;
  if (watches.empty()) state->sources = nullptr;
  return !watches.empty();
}

/// For each group it writes an id, a newline, the report and a null byte. It reads nothing.
void write_reports(const std::vector<Descriptor>& readers, const Watches& watches) {
  const auto pinged = waking_time();
  const auto limit = Clock::now() + timing::kTimeForStatus;
  for (const auto& watch : watches) watch->ping();
  for (const auto& watch : watches) watch->wait_for_pongs(limit);
  std::string text;
  for (const auto& watch : watches) text += watch->report(pinged) + '\0';
  const Deadline deadline(timing::kTimeForStatus);
  for (const Descriptor& reader : readers) {
    for (std::string_view rest = text; !rest.empty() && wait_for(reader, POLLOUT, deadline);) {
      const ssize_t sent = send(reader.get(), rest.data(), rest.size(), MSG_NOSIGNAL);
      rest.remove_prefix(sent < 0 ? rest.size() : sent);
    }
  }
}

void answer_status(const Descriptor& listener, const Watches& watches) {
  const auto readers = std::make_shared<std::vector<Descriptor>>();
  while (Descriptor caller = accept_from(listener)) {
    if (is_same_user(caller)) readers->push_back(std::move(caller));
  }
  if (readers->empty()) return;
  try {
    run_in_background([readers, watches] { write_reports(*readers, watches); });
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): they get no answer.
  }
}

void run_monitor(const Sources& sources) {
  std::array<epoll_event, 3> events;
  Watches watches;
  for (auto next_tick = Clock::now();; watches.clear()) {
    const int count =
        epoll_wait(sources.epoll.get(), events.data(), events.size(), kWaitSlice.count());
    if (!list_watches(watches)) return;
    for (int i = 0; i < count; ++i) {
      if (events[i].data.u64 == Status) answer_status(sources.status, watches);
      if (events[i].data.u64 == Links) Overlay::read_links();
    }
    // With no event too, since other threads also read the links.
    for (const auto& watch : watches) watch->read_notices();
    const auto now = Clock::now();
    if (now < next_tick) continue;
    for (const auto& watch : watches) watch->tick();
    constexpr int kRestPerWork = 50;
    next_tick = now + std::clamp<Clock::duration>(kRestPerWork * (Clock::now() - now),
                                                  timing::kShortestTick, timing::kLongestTick);
  }
}

}  // namespace

void start_monitoring(std::shared_ptr<Watch> watch) {
  const auto state = monitor();
  if (!state->sources) {
    const auto sources = std::make_shared<const Sources>();
    run_in_background([sources] { run_monitor(*sources); });
    state->sources = sources;
  }
  if (watch->has_links()) subscribe(state->sources->epoll, Overlay::news(), EPOLLIN, Links);
  state->watches.push_back(std::move(watch));
}

void stop_monitoring(const Watch& watch) {
  const auto state = monitor();
  std::erase_if(state->watches, [&](const auto& other) { return other.get() == &watch; });
  if (state->watches.empty() && state->sources) eventfd_write(state->sources->wake.get(), 1);
}

}  // namespace dist_c10d
