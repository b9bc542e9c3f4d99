// A watch's timeouts, and finding out who caused one.
#include <algorithm>

#include "base/limits.h"
#include "base/text.h"
#include "membership/watch.h"

namespace dist_c10d {
namespace {

// A member whose monitor takes longer than this to answer is taken to be stopped or cut off.
constexpr Duration kWaitForAnswers{250};
// Longer than a network takes to acknowledge a packet.
constexpr Duration kLongestRoundTrip{100};
constexpr Duration kLongestBetweenQuestions{10'000};

/// A few by name, and more by their ranks alone.
std::vector<std::string> name_all(const Members& members) {
  constexpr size_t kMostNamed = 16;
  std::vector<std::string> names(members.size());
  std::ranges::transform(members, names.begin(), &Member::name);
  if (members.size() <= kMostNamed) return names;
  std::vector<int> ranks(members.size());
  std::ranges::transform(members, ranks.begin(), &Member::global_rank);
  std::ranges::sort(ranks);
  return {"each of ranks " + describe_ranks(ranks)};
}

}  // namespace

uint64_t Watch::set_alarm(Awaited awaited, Duration timeout) {
  const std::lock_guard lock(mutex_);
  alarms_.push_back({++last_alarm_, awaited, timeout});
  return last_alarm_;
}

std::vector<Watch::Alarm>::iterator Watch::find_alarm(uint64_t id) {
  return std::ranges::lower_bound(alarms_, id, {}, &Alarm::id);
}

void Watch::cancel_alarm(uint64_t alarm) {
  const std::lock_guard lock(mutex_);
  const auto found = find_alarm(alarm);
  if (found != alarms_.end() && found->id == alarm && found->is_set) unset(*found);
}

void Watch::unset(Alarm& alarm) {
  alarm = {.id = alarm.id, .is_set = false};
  if (2 * ++unset_alarms_ < alarms_.size()) return;
  std::erase_if(alarms_, [](const Alarm& other) { return !other.is_set; });
  unset_alarms_ = 0;
}

void Watch::ask_peers(Clock::time_point now) {
  last_asked_ = now;
  for (int peer = 0; peer < std::ssize(peers_); ++peer) {
    Peer& other = peers_[peer];
    if (!can_reach(peer) || other.asked_at) continue;
    other.asked_at = now;
    tell(peer,
         {.type = Notice::Type::WhereAreYou, .reached = reached_, .messages = other.launched});
  }
}

bool Watch::have_all_answered() const {
  for (int peer = 0; peer < std::ssize(peers_); ++peer) {
    if (peers_[peer].asked_at && can_reach(peer)) return false;
  }
  return true;
}

void Watch::call_the_roll(bool blames_the_mute) {
  std::unique_lock lock(mutex_);
  ask_peers(waking_time());
  news_.wait_for(lock, kWaitForAnswers, [&] { return have_all_answered(); });
  for (int peer = 0; peer < std::ssize(peers_); ++peer)
    peers_[peer].is_blamed = is_mute(peer) && (blames_the_mute || peers_[peer].is_blamed);
}

std::vector<const Watch::Alarm*> Watch::time_waits(Clock::time_point now) {
  std::vector<const Alarm*> waits;
  const int64_t reached = reached_;
  const Duration timeout = running_timeout_;
  if (reached != finished_) {
    if (running_.awaited.collective != reached) {
      running_ = {.awaited = {reached}, .timeout = timeout, .since = now};
    }
    waits.push_back(&running_);
  }
  for (Alarm& alarm : alarms_) {
    if (!alarm.is_set) continue;
    alarm.since = alarm.since.value_or(now);
    waits.push_back(&alarm);
  }
  return waits;
}

std::optional<Cause> Watch::find_timeout(Clock::time_point now) {
  const std::vector<const Alarm*> waits = time_waits(now);
  const auto expired = std::ranges::find_if(
      waits, [&](const Alarm* wait) { return *wait->since + wait->timeout <= now; });
  if (expired != waits.end()) {
    if (!expired_at_) ask_peers(expired_at_.emplace(now));
    if (!have_all_answered() && now < *expired_at_ + kWaitForAnswers) return std::nullopt;
    return name_the_missing(**expired, now);
  }
  expired_at_.reset();
  // Asking now and then shows who has stopped, and which paths are cut, before anybody's time is
  // up.
  for (const Alarm* wait : waits) {
    if (auto silence = find_silence(*wait, now)) return silence;
    const Duration interval = std::min({wait->timeout / 4, timeout_ / 4, kLongestBetweenQuestions});
    if (now >= std::max(*wait->since, last_asked_) + interval) ask_peers(now);
  }
  return std::nullopt;
}

std::optional<Cause> Watch::find_silence(const Alarm& alarm, Clock::time_point now) const {
  // What is left of no limit, as when one wait follows another, is still none.
  if (alarm.timeout < kLongestTimeout / 2) return std::nullopt;
  for (int peer = 0; peer < std::ssize(peers_); ++peer) {
    const Peer& other = peers_[peer];
    const bool is_awaited = alarm.awaited.peer == kAnyPeer || alarm.awaited.peer == peer;
    if (!is_awaited || !other.is_connected() || now < other.asked_at.value_or(now) + timeout_ ||
        !is_mute(peer))
      continue;
    return Cause{
        ErrorKind::Timeout,
        c10::str("after ", describe(timeout_), ", ", members_[peer].name(), " does not answer"),
        {members_[peer].global_rank}};
  }
  return std::nullopt;
}

Cause Watch::find_unreachable(Clock::time_point now) const {
  Cause cause{.kind = ErrorKind::Timeout};
  Members cut_off;
  for (int peer = 0; peer < std::ssize(peers_); ++peer) {
    const Peer& other = peers_[peer];
    if (now < other.asked_at.value_or(now) + kLongestRoundTrip) continue;
    if (!can_reach(peer)) continue;
    if (!overlay_->channel().awaits_acknowledgement(overlay_->id_of(overlay_->next_hop(peer))))
      continue;
    cause.culprits.push_back(members_[peer].global_rank);
    cut_off.push_back(members_[peer]);
  }
  if (!cut_off.empty()) cause.detail = self().name() + " cannot reach " + join(name_all(cut_off));
  return cause;
}

Cause Watch::name_the_missing(const Alarm& alarm, Clock::time_point now) const {
  const std::string after = c10::str("after ", describe(alarm.timeout), ", ");
  // A member that is cut off is late too, and makes others late, so that comes first.
  Cause cut = find_unreachable(now);
  for (const Peer& peer : peers_) {
    if (cut.culprits.empty() && !peer.asked_at) cut = peer.unreachable;
  }
  if (!cut.culprits.empty()) return {ErrorKind::Timeout, after + cut.detail, cut.culprits};

  const auto [collective, awaited_peer] = alarm.awaited;
  // A queued call is held up by the one in progress.
  const int64_t blocked = std::min<int64_t>(collective, reached_);
  Cause cause{.kind = ErrorKind::Timeout};
  std::map<std::string, Members> by_finding;
  for (int peer = 0; peer < std::ssize(members_); ++peer) {
    const Peer* state =
        peers_.empty() || peer == rank_ || is_hidden(peer) ? nullptr : &peers_[peer];
    const bool mute = state && state->asked_at && state->state != Peer::State::Left;
    std::string finding;
    if (mute) {  // Even if a message is awaited from another, which it may be holding up.
      finding = " does not answer";
    } else if (peer == awaited_peer) {
      finding = " has not made the matching call";
    } else if (state && state->reached < blocked) {
      finding = c10::str(" has not arrived at call #", blocked);
    }
    if (finding.empty()) continue;
    by_finding[finding].push_back(members_[peer]);
    cause.culprits.push_back(members_[peer].global_rank);
  }
  std::vector<std::string> findings;
  for (const auto& [finding, members] : by_finding) {
    for (const std::string& name : name_all(members)) findings.push_back(name + finding);
  }
  if (findings.empty()) {
    findings.emplace_back(collective == 0  ? "no member has sent a matching message"
                          : peers_.empty() ? "the backend has not finished the call"
                                           : "every member has arrived, but the call is not done");
  }
  cause.detail = after + join(findings, "; ");
  return cause;
}

}  // namespace dist_c10d
