// A watch's timeouts, and finding out who caused one.
#include <algorithm>

#include "base/text.h"
#include "membership/watch.h"

namespace dist_c10d {
namespace {

// A member whose monitor takes longer than this to answer is taken to be stopped or cut off.
constexpr Duration kWaitForAnswers{250};

}  // namespace

uint64_t Watch::set_alarm(Awaited awaited, Duration timeout) {
  const std::lock_guard lock(mutex_);
  alarms_.push_back({++last_alarm_, awaited, timeout, Clock::now() + timeout});
  return last_alarm_;
}

std::vector<Watch::Alarm>::iterator Watch::find_alarm(uint64_t id) {
  return std::ranges::lower_bound(alarms_, id, {}, &Alarm::id);
}

void Watch::cancel_alarm(uint64_t alarm) {
  const std::lock_guard lock(mutex_);
  const auto found = find_alarm(alarm);
  if (found != alarms_.end() && found->id == alarm) alarms_.erase(found);
}

std::optional<Watch::Alarm> Watch::find_expired(Clock::time_point now) {
  const int64_t reached = reached_;
  const Duration timeout = running_timeout_;
  if (reached != finished_) {
    if (running_.awaited.collective != reached) {
      running_ = {.awaited = {reached}, .timeout = timeout, .due = now + timeout};
    }
    if (running_.due <= now) return running_;
  }
  const auto found = std::ranges::find_if(alarms_, [&](const Alarm& a) { return a.due <= now; });
  return found == alarms_.end() ? std::nullopt : std::optional(*found);
}

std::optional<Cause> Watch::find_timeout(Clock::time_point now) {
  const auto alarm = find_expired(now);
  if (!alarm) {
    asked_at_.reset();
    return std::nullopt;
  }
  if (!asked_at_) {
    asked_at_ = now;
    for (Peer& peer : peers_) peer.answered = false;
    tell_peers({.type = Notice::Type::WhereAreYou});
  }
  const bool all_answered = std::ranges::all_of(
      peers_, [](const Peer& peer) { return peer.answered || !peer.link.socket(); });
  if (!all_answered && now < *asked_at_ + kWaitForAnswers) return std::nullopt;
  return name_the_missing(*alarm);
}

Cause Watch::name_the_missing(const Alarm& alarm) const {
  const auto [collective, awaited_peer] = alarm.awaited;
  // A queued call is held up by the one in progress.
  const int64_t blocked = std::min<int64_t>(collective, reached_);
  Cause cause{.kind = ErrorKind::Timeout};
  std::vector<std::string> findings;
  for (int peer = 0; peer < std::ssize(members_); ++peer) {
    const Peer* state = peers_.empty() || peer == rank_ ? nullptr : &peers_[peer];
    const bool mute = state && !state->answered && state->state != Peer::State::Left;
    std::string finding;
    if (mute && (awaited_peer == kAnyPeer || awaited_peer == peer)) {
      finding = " does not answer";
    } else if (peer == awaited_peer) {
      finding = " has not made the matching call";
    } else if (state && state->reached < blocked) {
      finding = c10::str(" has not arrived at call #", blocked);
    }
    if (finding.empty()) continue;
    findings.push_back(members_[peer].name() + finding);
    cause.culprits.push_back(members_[peer].global_rank);
  }
  if (findings.empty()) {
    findings.emplace_back(collective == 0  ? "no member has sent a matching message"
                          : peers_.empty() ? "the backend has not finished the call"
                                           : "every member has arrived, but the call is not done");
  }
  cause.detail = c10::str("after ", describe(alarm.timeout), ", ", join(findings, "; "));
  return cause;
}

}  // namespace dist_c10d
