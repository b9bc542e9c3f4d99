#pragma once

#include <map>

#include "membership/deadlines.h"

namespace dist_c10d {

/// Decides whether calls on GPU streams can end well. Several may be unfinished at once, and the
/// backend notices neither that a member has left nor that one has refused a call.
class Launches {
 public:
  /// The messages with one peer.
  struct Traffic {
    MessageCounts launched;
    MessageCounts finished;
  };

  Launches(const Liveness& liveness, Deadlines& deadlines)
      : liveness_(liveness), deadlines_(deadlines), traffic_(liveness.peers().size()) {}

  /// Returns the launch's alarm.
  uint64_t begin(Awaited awaited, MessageCounts messages, Duration timeout) {
    if (awaited.peer != kAnyPeer && !traffic_.empty()) {
      MessageCounts& total = traffic_[awaited.peer].launched;
      messages = total = {total.sent + messages.sent, total.received + messages.received};
    }
    return deadlines_.set(awaited, timeout, messages);
  }
  void note_success(const Deadlines::Alarm& launch) {
    if (launch.awaited.peer != kAnyPeer && !traffic_.empty())
      traffic_[launch.awaited.peer].finished = *launch.launched;
  }
  void note_refusal(int64_t number, int member, const std::string& detail) {
    Refusal& refusal = refusals_[number];
    refusal.is_own |= member == liveness_.rank();
    refusal.detail = detail;
    if (++refusal.members == std::ssize(liveness_.members())) refusals_.erase(number);
  }

  const Traffic& traffic(int peer) const { return traffic_[peer]; }
  /// The number up to which every collective is finished, on the GPU too.
  int64_t finished(int64_t on_cpu) const {
    for (const Deadlines::Alarm& alarm : deadlines_.alarms()) {
      const int64_t number = alarm.awaited.collective;
      if (alarm.launched && number != 0) return std::min(on_cpu, number - 1);
    }
    return on_cpu;
  }
  /// Whether it follows a refusal of this member's that some other has yet to match. It may then
  /// have been paired with that member's earlier call, so it must not end.
  bool is_in_doubt(uint64_t alarm) const {
    return std::ranges::any_of(refusals_, [&](const auto& numbered) {
      return numbered.second.is_own && numbered.first < deadlines_.find(alarm).awaited.collective;
    });
  }
  /// Why a launch can never finish well, if that is known.
  std::optional<Cause> find_failure(const Deadlines::Alarm& launch) const {
    const auto [collective, awaited_peer] = launch.awaited;
    for (const auto& [number, refusal] : refusals_) {
      if (number <= collective && !refusal.is_own)
        return Cause{ErrorKind::Mismatch, refusal.detail};
    }
    for (const Liveness::Peer& peer : liveness_.peers()) {
      if (!peer.has_retired()) continue;
      const bool lacks_messages = launch.launched->sent > peer.messages.received ||
                                  launch.launched->received > peer.messages.sent;
      if (peer.reached < collective || (peer.rank == awaited_peer && lacks_messages))
        return liveness_.cause_of_loss(peer);
    }
    return std::nullopt;
  }

 private:
  /// A collective that some members have refused.
  struct Refusal {
    int members = 0;
    bool is_own = false;
    std::string detail;
  };

  const Liveness& liveness_;
  Deadlines& deadlines_;
  std::vector<Traffic> traffic_;
  std::map<int64_t, Refusal> refusals_;
};

}  // namespace dist_c10d
