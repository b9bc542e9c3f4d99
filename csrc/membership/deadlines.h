#pragma once

#include <functional>
#include <map>

#include "membership/liveness.h"

namespace dist_c10d {

/// Which calls this member waits in, when the time of each is up, and whose fault that is.
/// It is given the time, and does no I/O.
class Deadlines {
 public:
  struct Alarm {
    uint64_t id = 0;
    Awaited awaited;
    Duration timeout{};
    /// Set for a launch: the messages with its peer, up to and including its own.
    std::optional<MessageCounts> launched;
    /// When a tick first saw it, which spares calls the clock.
    std::optional<Clock::time_point> since;
    bool is_set = true;
  };
  /// What a tick asks for.
  struct Actions {
    std::optional<Cause> failure;
    std::vector<int> pings;
  };

  /// `is_unacknowledged` tells whether a neighbour's host has yet to acknowledge what it was sent.
  Deadlines(Liveness& liveness, const Position& position,
            std::function<bool(int)> is_unacknowledged)
      : liveness_(liveness), position_(position), is_unacknowledged_(std::move(is_unacknowledged)) {
    alarms_.reserve(8);  // So that a blocking message allocates nothing, even when it has to wait.
  }

  uint64_t set(Awaited awaited, Duration timeout, std::optional<MessageCounts> launched = {}) {
    alarms_.push_back({++last_id_, awaited, timeout, launched});
    return last_id_;
  }
  void cancel(uint64_t id) {
    const auto alarm = std::ranges::lower_bound(alarms_, id, {}, &Alarm::id);
    if (alarm == alarms_.end() || alarm->id != id || !alarm->is_set) return;
    *alarm = {.id = id, .is_set = false};
    if (2 * ++cancelled_ < alarms_.size()) return;
    std::erase_if(alarms_, [](const Alarm& other) { return !other.is_set; });
    cancelled_ = 0;
  }

  /// It must be set.
  const Alarm& find(uint64_t id) const {
    return *std::ranges::lower_bound(alarms_, id, {}, &Alarm::id);
  }
  /// Oldest first.
  const std::vector<Alarm>& alarms() const { return alarms_; }

  /// During a call that has no limit, a member that is silent for `group_timeout` counts as lost.
  Actions tick(Duration group_timeout, Clock::time_point now) {
    const std::vector<const Alarm*> waits = time_waits(now);
    const auto expired = std::ranges::find_if(
        waits, [&](const Alarm* wait) { return *wait->since + wait->timeout <= now; });
    Actions actions;
    if (expired != waits.end()) {
      if (!expired_at_) actions.pings = liveness_.ping(expired_at_.emplace(last_pinged_ = now));
      if (liveness_.have_all_answered() || now >= *expired_at_ + timing::kWaitForPongs)
        actions.failure = name_the_missing(**expired, now);
      return actions;
    }
    expired_at_.reset();
    // Pings show who has stopped, and which paths are cut, before anybody's time is up.
    for (const Alarm* wait : waits) {
      actions.failure = find_silence(*wait, group_timeout, now);
      if (actions.failure) break;
      const Duration interval =
          std::min({wait->timeout / 4, group_timeout / 4, timing::kLongestBetweenPings});
      if (now > last_pinged_ && now >= std::max(*wait->since, last_pinged_) + interval)
        actions.pings = liveness_.ping(last_pinged_ = now);
    }
    return actions;
  }

  /// The members whose hosts have not even acknowledged this one's ping.
  Cause find_unreachable(Clock::time_point now) const {
    const Members& members = liveness_.members();
    Members cut_off;
    for (const Peer& peer : liveness_.peers()) {
      if (now < peer.pinged_at.value_or(now) + timing::kLongestRoundTrip) continue;
      if (!liveness_.can_reach(peer) || !is_unacknowledged_(peer.next_hop)) continue;
      cut_off.push_back(members[peer.rank]);
    }
    if (cut_off.empty()) return {};
    return {ErrorKind::Timeout,
            members[liveness_.rank()].name() + " cannot reach " + join(name_all(cut_off)),
            global_ranks_of(cut_off)};
  }

 private:
  using Peer = Liveness::Peer;

  /// A few by name, and more by their ranks alone.
  static std::vector<std::string> name_all(const Members& members) {
    constexpr size_t kMostNamed = 16;
    if (members.size() <= kMostNamed) return c10::fmap(members, std::mem_fn(&Member::name));
    return {"each of " + name_ranks(global_ranks_of(members))};
  }

  /// The alarms, and one for the collective in progress.
  std::vector<const Alarm*> time_waits(Clock::time_point now) {
    std::vector<const Alarm*> waits;
    if (const int64_t reached = position_.reached; reached != position_.finished) {
      if (running_.awaited.collective != reached)
        running_ = {.awaited = {reached}, .timeout = position_.timeout, .since = now};
      waits.push_back(&running_);
    }
    for (Alarm& alarm : alarms_) {
      if (!alarm.is_set) continue;
      alarm.since = alarm.since.value_or(now);
      waits.push_back(&alarm);
    }
    return waits;
  }

  std::optional<Cause> find_silence(const Alarm& alarm, Duration limit,
                                    Clock::time_point now) const {
    // What is left of no limit, as when one wait follows another, is still none.
    if (alarm.timeout < kLongestTimeout / 2) return std::nullopt;
    for (const Peer& peer : liveness_.peers()) {
      const bool is_awaited = alarm.awaited.peer == kAnyPeer || alarm.awaited.peer == peer.rank;
      if (!is_awaited || !peer.is_connected() || !liveness_.is_unresponsive(peer) ||
          now < *peer.pinged_at + limit)
        continue;
      const Member& member = liveness_.members()[peer.rank];
      return Cause{ErrorKind::Timeout,
                   concat("after ", describe(limit), ", ", member.name(), " does not answer"),
                   {member.global_rank}};
    }
    return std::nullopt;
  }

  Cause name_the_missing(const Alarm& alarm, Clock::time_point now) const {
    const Members& members = liveness_.members();
    const std::vector<Peer>& peers = liveness_.peers();
    const std::string after = concat("after ", describe(alarm.timeout), ", ");
    // A member that is cut off is late too, and makes others late, so that comes first.
    Cause cut = find_unreachable(now);
    for (const Peer& peer : peers) {
      if (cut.culprits.empty() && !peer.pinged_at) cut = peer.unreachable;
    }
    if (!cut.culprits.empty()) return {ErrorKind::Timeout, after + cut.detail, cut.culprits};

    const auto [collective, awaited_peer] = alarm.awaited;
    // A queued call is held up by the one in progress.
    const int64_t blocked = std::min<int64_t>(collective, position_.reached);
    Cause cause{.kind = ErrorKind::Timeout};
    std::map<std::string, Members> by_finding;
    for (int peer = 0; peer < std::ssize(members); ++peer) {
      const bool is_known =
          !peers.empty() && peer != liveness_.rank() && !liveness_.is_hidden(peers[peer]);
      std::string finding;
      if (is_known && peers[peer].pinged_at && peers[peer].state != Liveness::State::Left) {
        // It may be holding up the one whose message is awaited.
        finding = " does not answer";
      } else if (peer == awaited_peer) {
        finding = " has not made the matching call";
      } else if (is_known && peers[peer].reached < blocked) {
        finding = concat(" has not arrived at call #", blocked);
      }
      if (finding.empty()) continue;
      by_finding[finding].push_back(members[peer]);
      cause.culprits.push_back(members[peer].global_rank);
    }
    std::vector<std::string> findings;
    for (const auto& [finding, found] : by_finding) {
      for (const std::string& name : name_all(found)) findings.push_back(name + finding);
    }
    if (findings.empty()) {
      findings.emplace_back(collective == 0 ? "no member has sent a matching message"
                            : peers.empty() ? "the backend has not finished the call"
                                            : "every member has arrived, but the call is not done");
    }
    cause.detail = after + join(findings, "; ");
    return cause;
  }

  Liveness& liveness_;
  const Position& position_;
  const std::function<bool(int)> is_unacknowledged_;
  /// By id. Those that are no longer set stay until they are half, so that each costs the same.
  std::vector<Alarm> alarms_;
  size_t cancelled_ = 0;
  uint64_t last_id_ = 0;
  Alarm running_;  ///< For the collective in progress, from when a tick first saw it.
  Clock::time_point last_pinged_;
  std::optional<Clock::time_point> expired_at_;
};

}  // namespace dist_c10d
