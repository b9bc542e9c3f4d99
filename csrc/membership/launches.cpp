// A watch's calls on GPU streams.
#include <algorithm>

#include "membership/watch.h"

namespace dist_c10d {

uint64_t Watch::begin_launch(Awaited awaited, MessageCounts messages, Duration timeout) {
  const std::lock_guard lock(mutex_);
  if (awaited.peer != kAnyPeer && !peers_.empty()) {
    MessageCounts& total = peers_[awaited.peer].launched;
    messages = total = {total.sent + messages.sent, total.received + messages.received};
  }
  alarms_.push_back({++last_alarm_, awaited, timeout, messages});
  return last_alarm_;
}

std::optional<Cause> Watch::end_launch(uint64_t alarm) {
  std::unique_lock lock(mutex_);
  const auto launch = find_alarm(alarm);
  std::optional<Cause> doom = cause_ ? cause_ : find_doom(*launch);
  if (!doom && launch->awaited.peer != kAnyPeer && !peers_.empty()) {
    peers_[launch->awaited.peer].finished = *launch->launched;
  }
  unset(*launch);
  lock.unlock();
  return doom ? std::optional(fail(*std::move(doom))) : std::nullopt;
}

bool Watch::is_in_doubt(uint64_t alarm) {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(refusals_, [&](const auto& numbered) {
    return numbered.second.is_own && numbered.first < find_alarm(alarm)->awaited.collective;
  });
}

void Watch::send_launch_frame(int peer, std::string frame) {
  const std::lock_guard lock(mutex_);
  tell(peer, {.type = Notice::Type::Launches, .cause = {.detail = std::move(frame)}});
}

bool Watch::has_lost_relay(int peer) const {
  const std::lock_guard lock(mutex_);
  return is_relayed(peer) && peers_[overlay_->next_hop(peer)].state == Peer::State::Left;
}

void Watch::catch_up() {
  Channel::read_links();
  read_notices();
}

void Watch::announce_refusal(int64_t number, const std::string& call) {
  constexpr size_t kMostBytes = 512;
  const std::lock_guard lock(mutex_);
  if (peers_.empty()) return;
  const std::string detail =
      "the ranks disagree: " + self().name() + " refused " +
      call.substr(0, call.size() <= kMostBytes ? kMostBytes : call.rfind(' ', kMostBytes));
  note_refusal(number, rank_, detail);
  tell_peers({.type = Notice::Type::Refusal, .cause = {.detail = detail}, .refused = number});
}

void Watch::note_refusal(int64_t number, int member, const std::string& detail) {
  Refusal& refusal = refusals_[number];
  refusal.is_own |= member == rank_;
  refusal.detail = detail;
  if (++refusal.members == std::ssize(members_)) refusals_.erase(number);
}

int64_t Watch::finished() const {
  const int64_t on_cpu = finished_;
  for (const Alarm& alarm : alarms_) {
    const int64_t number = alarm.awaited.collective;
    if (alarm.launched && number != 0) return std::min(on_cpu, number - 1);
  }
  return on_cpu;
}

std::optional<Cause> Watch::find_doom(const Alarm& launch) const {
  const auto [collective, awaited_peer] = launch.awaited;
  for (const auto& [number, refusal] : refusals_) {
    if (number <= collective && !refusal.is_own) return Cause{ErrorKind::Mismatch, refusal.detail};
  }
  for (int peer = 0; peer < std::ssize(peers_); ++peer) {
    const Peer& other = peers_[peer];
    if (!other.has_retired()) continue;
    const bool lacks_messages = launch.launched->sent > other.its_total.received ||
                                launch.launched->received > other.its_total.sent;
    if (other.reached < collective || (peer == awaited_peer && lacks_messages)) {
      return cause_of_loss(peer);
    }
  }
  return std::nullopt;
}

}  // namespace dist_c10d
