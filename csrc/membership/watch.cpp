// A watch's links and its first cause. deadlines.cpp has its timeouts, and launches.cpp
// its calls on GPU streams.
#include "membership/watch.h"

#include <algorithm>
#include <utility>

#include "base/wire.h"
#include "membership/monitor.h"

namespace dist_c10d {
namespace {

// A process may end without a goodbye the moment its own part of a call is done. The others get
// this long to finish theirs.
constexpr Duration kGraceAfterDeath{100};
constexpr Duration kWaitForExplanation{800};
constexpr size_t kMaxDetailBytes = 16384;

uint32_t next_id() {
  static std::atomic<uint32_t> last;
  return ++last;
}

}  // namespace

Watch::Watch(Members members, int rank, std::vector<Link> links)
    : members_(std::move(members)), rank_(rank), id_(next_id()) {
  for (Link& link : links) peers_.push_back({.link = std::move(link)});
  alarms_.reserve(8);  // So that a blocking message allocates nothing, even when it has to wait.
}

void Watch::start(Duration timeout, Listeners listeners, Label label) {
  const std::lock_guard lock(mutex_);
  timeout_ = timeout;
  listeners_ = std::move(listeners);
  label_ = std::move(label);
  Monitor::instance().add(shared_from_this());
  for (int peer = 0; peer < std::ssize(peers_); ++peer) {
    if (peer == rank_) continue;
    close_when_silent(peers_[peer].link.socket(), timeout);
    Monitor::instance().listen(*this, peer, peers_[peer].link.socket());
  }
}

void Watch::begin_leaving() {
  const std::lock_guard lock(mutex_);
  leaving_ = true;
  tell_peers({.type = Notice::Type::Leaving});
}

bool Watch::say_goodbye(bool is_rejoining) {
  const std::lock_guard lock(mutex_);
  is_rejoining_ = is_rejoining;
  tell_peers({.type = is_rejoining ? Notice::Type::Rejoining : Notice::Type::Goodbye});
  listeners_ = {};
  if (!cause_) cause_ = {ErrorKind::Aborted, "the group was shut down"};
  return failed_.exchange(true);
}

void Watch::stop(Duration linger) {
  std::unique_lock lock(mutex_);
  if (is_rejoining_) tell_peers({.type = Notice::Type::Goodbye});
  news_.wait_for(lock, linger,
                 [&] { return std::ranges::count_if(peers_, &Peer::is_connected) <= 1; });
  for (Peer& peer : peers_) peer.link = {};
  Monitor::instance().remove(*this);
}

void Watch::tell_peers(Notice notice) {
  const bool is_goodbye =
      notice.type == Notice::Type::Goodbye || notice.type == Notice::Type::Rejoining;
  notice.reached = is_goodbye ? finished() : reached_.load();
  for (Peer& peer : peers_) {
    notice.messages = is_goodbye ? peer.finished : peer.launched;
    if (peer.link.socket()) peer.link.send(encode(notice));
  }
}

Cause Watch::fail(Cause cause) {
  std::unique_lock lock(mutex_);
  if (cause_) return *cause_;
  if (finished() < cause.after_collective) {
    if (!postponed_) postponed_ = std::move(cause);
    news_.notify_all();
    return *postponed_;
  }
  if (cause.detail.size() > kMaxDetailBytes) {
    cause.detail.replace(cause.detail.rfind(' ', kMaxDetailBytes) + 1, std::string::npos, "...");
  }
  cause_ = cause;
  failed_ = true;
  // Everyone passes the cause on, so that on each link it precedes whatever it leads to.
  if (!leaving_) tell_peers({.type = Notice::Type::Failure, .cause = cause});
  const auto on_failure = std::exchange(listeners_.on_failure, nullptr);
  lock.unlock();
  if (on_failure) on_failure();
  news_.notify_all();
  return cause;
}

std::optional<Cause> Watch::cause() const {
  const std::lock_guard lock(mutex_);
  return cause_;
}

Cause Watch::fail_for_disconnection(int peer, const std::string& symptom, bool in_collective) {
  std::unique_lock lock(mutex_);
  const auto is_gone = [&] {
    return !peers_.empty() && peers_[peer].state != Peer::State::Present;
  };
  news_.wait_for(lock, kWaitForExplanation, [&] { return cause_ || postponed_ || is_gone(); });
  const Cause unexplained{ErrorKind::PeerLost,
                          "lost the connection to " + members_[peer].name() + ": " + symptom,
                          {members_[peer].global_rank}};
  Cause cause = postponed_.value_or(is_gone() ? cause_of_loss(peer) : unexplained);
  if (in_collective) cause.after_collective = 0;  // It is past saving.
  lock.unlock();
  return fail(std::move(cause));
}

Cause Watch::fail_for_fault(Cause symptom) {
  std::unique_lock lock(mutex_);
  news_.wait_for(lock, kWaitForExplanation, [&] { return cause_.has_value(); });
  Cause cause = postponed_.value_or(std::move(symptom));
  cause.after_collective = 0;
  lock.unlock();
  return fail(std::move(cause));
}

bool Watch::is_gone(const Peer& peer) const {
  // One that left in good order is missed only by a reconnection.
  return peer.has_died || (is_rejoining_ && peer.state == Peer::State::Left && !peer.is_rejoining);
}

std::vector<int> Watch::failed_ranks() const {
  const std::lock_guard lock(mutex_);
  std::set<int> ranks;
  if (cause_) ranks.insert(cause_->culprits.begin(), cause_->culprits.end());
  for (size_t peer = 0; peer < peers_.size(); ++peer) {
    if (is_gone(peers_[peer]) || peers_[peer].is_blamed) ranks.insert(members_[peer].global_rank);
  }
  return {ranks.begin(), ranks.end()};
}

void Watch::check_alive(const std::vector<int>& global_ranks) const {
  const std::lock_guard lock(mutex_);
  const auto dead = std::ranges::find_if(peers_, &Peer::has_died);
  for (int peer = 0; peer < std::ssize(peers_); ++peer) {
    const bool has_turned_back =
        dead != peers_.end() && peers_[peer].is_rejoining && !is_rejoining_;
    if (!is_gone(peers_[peer]) && !has_turned_back) continue;
    if (std::ranges::count(global_ranks, members_[peer].global_rank) == 0) continue;
    const int lost = is_gone(peers_[peer]) ? peer : static_cast<int>(dead - peers_.begin());
    throw PeerLost(cause_of_loss(lost).detail);
  }
}

void Watch::read_link(int peer) {
  const std::lock_guard reading(reading_);
  std::unique_lock lock(mutex_);
  Peer& sender = peers_[peer];
  while (sender.link.socket()) {
    const auto frame = sender.link.try_receive();
    if (!frame) break;
    // Takes effect before the next frame, so that nobody takes the peer's leaving for the cause.
    if (auto cause = handle(peer, *frame)) {
      lock.unlock();
      fail(*std::move(cause));
      lock.lock();
    }
  }
  if (sender.link.state() != Link::State::Open) {
    const bool silent = sender.link.state() == Link::State::Silent;
    sender.has_died = !silent && (sender.is_connected() || sender.is_rejoining);
    if (sender.is_connected()) {
      sender.state = silent ? Peer::State::Silent : Peer::State::Dead;
      sender.lost_at = waking_time();
    }
    sender.link = {};
  }
  news_.notify_all();
}

std::optional<Cause> Watch::handle(int peer, std::string_view frame) {
  Notice notice;
  try {
    notice = Notice::parse(frame);
  } catch (const Error& error) {
    return Cause{ErrorKind::Mismatch, members_[peer].name() + " sent " + error.detail()};
  }
  Peer& sender = peers_[peer];
  if (sender.state != Peer::State::Left) {
    sender.reached = notice.reached;
    sender.its_total = notice.messages;
  }
  switch (notice.type) {
    case Notice::Type::Failure: return notice.cause;
    case Notice::Type::Leaving: sender.state = Peer::State::Leaving; break;
    case Notice::Type::Goodbye:
    case Notice::Type::Rejoining:
      sender.state = Peer::State::Left;
      sender.is_rejoining = notice.type == Notice::Type::Rejoining;
      break;
    case Notice::Type::HereIAm:
      sender.asked_at.reset();
      sender.answered_at = Clock::now();
      sender.calls = std::move(notice.calls);
      sender.unreachable = std::move(notice.cause);
      break;
    case Notice::Type::Refusal: note_refusal(notice.refused, peer, notice.cause.detail); break;
    case Notice::Type::WhereAreYou:
      sender.link.send(encode(Notice{.type = Notice::Type::HereIAm,
                                     .reached = reached_,
                                     .cause = find_unreachable(waking_time()),
                                     .messages = sender.launched,
                                     .calls = latest_calls()}));
      break;
  }
  if (sender.has_retired() && listeners_.on_departure) listeners_.on_departure(peer);
  return std::nullopt;
}

Cause Watch::cause_of_loss(int peer) const {
  const Member& member = members_[peer];
  const Peer& lost = peers_[peer];
  const auto cause = [&](ErrorKind kind, const std::string& what) {
    return Cause{
        kind, member.name() + what, {member.global_rank}, lost.has_retired() ? lost.reached : 0};
  };
  if (lost.has_retired() && !lost.has_died)
    return cause(ErrorKind::PeerLost, " has shut the group down or exited");
  if (lost.state == Peer::State::Silent) {
    return cause(ErrorKind::Timeout, " is on a host that has gone silent to " + self().name());
  }
  return cause(ErrorKind::PeerLost, " exited");
}

std::optional<Cause> Watch::find_loss(Clock::time_point now) const {
  if (postponed_ && finished() >= postponed_->after_collective) return postponed_;
  for (const Alarm& alarm : alarms_) {
    if (auto doom = alarm.launched && !postponed_ ? find_doom(alarm) : std::nullopt) return doom;
  }
  const int64_t reached = reached_;
  const bool in_collective = reached != finished_;
  std::optional<int> first;
  for (int peer = 0; peer < std::ssize(peers_); ++peer) {
    const Peer& other = peers_[peer];
    if (other.has_retired()) {
      if (in_collective && !postponed_ && other.reached < reached) return cause_of_loss(peer);
    } else if (other.state != Peer::State::Present) {
      if (!first || other.lost_at < peers_[*first].lost_at) first = peer;
    }
  }
  if (first && now > peers_[*first].lost_at + kGraceAfterDeath) return cause_of_loss(*first);
  return std::nullopt;
}

void Watch::tick() {
  if (has_failed()) return;
  std::unique_lock lock(mutex_);
  const auto now = waking_time();
  auto cause = find_loss(now);
  if (!cause) cause = find_timeout(now);
  lock.unlock();
  if (cause) fail(*std::move(cause));
}

}  // namespace dist_c10d
