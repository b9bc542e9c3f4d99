#include "membership/status.h"

#include <fmt/format.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>

#include "base/background.h"
#include "base/process.h"
#include "base/text.h"
#include "membership/watch.h"

namespace dist_c10d {
namespace {

constexpr Duration kWaitForAnswers{1000};
constexpr Duration kWaitForReader{1000};

/// Where a member is, or else why that is not known.
struct Position {
  std::string absence;
  int64_t reached = 0;
  std::vector<CallState> calls;
  Clock::time_point as_of;
};

std::string name_awaited(const CallState& call, const Members& members,
                         const std::vector<Position>& positions) {
  if (call.number == 0) return call.root < 0 ? "any rank" : c10::str("rank ", call.root);
  std::vector<int> late;
  for (size_t member = 0; member < positions.size(); ++member) {
    if (positions[member].reached < call.number) late.push_back(members[member].global_rank);
  }
  std::ranges::sort(late);
  return late.empty() ? "" : (late.size() == 1 ? "rank " : "ranks ") + describe_ranks(late);
}

std::string describe(const Position& position, const auto& name_awaited) {
  if (!position.absence.empty()) return position.absence;
  if (position.calls.empty()) return "has made no call";
  std::vector<std::string> parts;
  for (const CallState& call : position.calls) {
    const std::string name = call.name + (call.number == 0 ? "" : c10::str(" #", call.number));
    const std::chrono::duration<double> age =
        Duration(call.age_ms) + (Clock::now() - position.as_of);
    if (call.is_running) {
      const std::string awaited = name_awaited(call);
      parts.push_back(fmt::format("in {} for {:.1f} s{}", name, age.count(),
                                  awaited.empty() ? "" : ", waiting for " + awaited));
    } else {
      parts.push_back(fmt::format("{} {} {:.1f} s ago", call.has_failed ? "failed" : "finished",
                                  name, age.count()));
    }
  }
  return join(parts, "; ");
}

void write_all(const Descriptor& reader, std::string_view text, const Deadline& deadline) {
  while (!text.empty() && wait_for(reader, POLLOUT, deadline)) {
    const ssize_t sent = send(reader.get(), text.data(), text.size(), MSG_NOSIGNAL);
    if (sent < 0) return;
    text.remove_prefix(sent);
  }
}

void answer(const std::vector<Descriptor>& readers,
            const std::vector<std::shared_ptr<Watch>>& watches) {
  const auto asked = Clock::now();
  for (const auto& watch : watches) watch->ask_around();
  for (const auto& watch : watches) watch->wait_for_answers(asked + kWaitForAnswers);
  std::string text;
  for (const auto& watch : watches) text += watch->report(asked) + '\0';
  const Deadline deadline(kWaitForReader);
  for (const Descriptor& reader : readers) write_all(reader, text, deadline);
}

}  // namespace

void Watch::ask_around() {
  const std::lock_guard lock(mutex_);
  ask_peers(waking_time());
}

void Watch::wait_for_answers(Clock::time_point limit) {
  std::unique_lock lock(mutex_);
  news_.wait_until(lock, limit, [&] { return have_all_answered(); });
}

std::vector<CallState> Watch::latest_calls() const {
  return listeners_.latest_calls ? listeners_.latest_calls() : std::vector<CallState>();
}

std::string Watch::report(Clock::time_point asked) const {
  const std::lock_guard lock(mutex_);
  const auto absence_of = [&](int member) {
    const Peer& peer = peers_[member];
    if (peer.has_died) return "exited";
    if (peer.state == Peer::State::Silent) return "is on a host that has gone silent";
    if (peer.state == Peer::State::Left) return peer.is_rejoining ? "is reconnecting" : "has left";
    if (peer.answered_at >= asked) return "";
    return is_hidden(member) ? "cannot be asked, since its relay does not answer"
                             : "does not answer";
  };
  std::vector<Position> positions(members_.size(), {"is not watched", INT64_MAX});
  for (int member = 0; member < std::ssize(peers_); ++member) {
    const Peer& peer = peers_[member];
    positions[member] = {absence_of(member), is_hidden(member) ? INT64_MAX : peer.reached,
                         peer.calls, peer.answered_at};
  }
  positions[rank_] = {is_rejoining_ ? "is reconnecting" : "", reached_, latest_calls(),
                      Clock::now()};

  std::string text = hex(label_.id) + '\n' + printable(label_.title) + '\n';
  if (cause_)
    text += "  failed: " + printable(message_of(Error(cause_->kind, cause_->detail))) + '\n';
  const auto awaited = [&](const CallState& call) {
    return name_awaited(call, members_, positions);
  };
  for (size_t member = 0; member < members_.size(); ++member)
    text += "  " + members_[member].name() + ": " + describe(positions[member], awaited) + '\n';
  return text;
}

Descriptor listen_for_status() {
  return listen_on(Address::local(
      c10::str("dist_c10d.status.", geteuid(), ".", getpid(), ".", hex(random_id()))));
}

void answer_status(const Descriptor& listener, std::vector<std::shared_ptr<Watch>> watches) {
  const auto readers = std::make_shared<std::vector<Descriptor>>();
  while (Descriptor caller = accept_from(listener)) {
    if (is_same_user(caller)) readers->push_back(std::move(caller));
  }
  if (readers->empty()) return;
  std::ranges::sort(watches, {}, &Watch::id);
  try {
    run_in_background([readers, watches = std::move(watches)] { answer(*readers, watches); });
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): they get no answer.
  }
}

}  // namespace dist_c10d
