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

Watch::Watch(Members members, int rank, std::unique_ptr<Overlay> overlay)
    : members_(std::move(members)),
      rank_(rank),
      id_(next_id()),
      overlay_(std::move(overlay)),
      peers_(overlay_ ? members_.size() : 0) {
  alarms_.reserve(8);  // So that a blocking message allocates nothing, even when it has to wait.
}

void Watch::start(Duration timeout, Listeners listeners, Label label) {
  const std::lock_guard lock(mutex_);
  timeout_ = timeout;
  listeners_ = std::move(listeners);
  label_ = std::move(label);
  Monitor::instance().add(shared_from_this());
  if (overlay_) Monitor::instance().listen_to_links();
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

void Watch::withdraw() {
  const std::lock_guard lock(mutex_);
  tell_peers({.type = Notice::Type::Goodbye, .cause = {ErrorKind::PeerLost, "withdrawn"}});
}

void Watch::check_none_withdrew(const std::vector<int>& global_ranks) const {
  const std::lock_guard lock(mutex_);
  for (size_t peer = 0; peer < peers_.size(); ++peer) {
    if (peers_[peer].has_withdrawn && std::ranges::count(global_ranks, members_[peer].global_rank))
      throw PeerLost(members_[peer].name(), " destroyed the group while it was reconnecting");
  }
}

void Watch::stop(Duration linger) {
  std::unique_lock lock(mutex_);
  if (is_rejoining_) tell_peers({.type = Notice::Type::Goodbye});
  news_.wait_for(lock, linger, [&] {
    return std::ranges::none_of(all_ranks(static_cast<int>(peers_.size())), [&](int peer) {
      return peers_[peer].is_connected() && can_reach(peer);
    });
  });
  const std::unique_ptr<Overlay> hanging_up = std::move(overlay_);
  Monitor::instance().remove(*this);
  lock.unlock();
}

bool Watch::can_reach(int peer) const {
  return overlay_ && peer != rank_ && !peers_[peer].has_hung_up &&
         !peers_[overlay_->next_hop(peer)].has_hung_up;
}

bool Watch::is_hidden(int peer) const {
  if (!is_relayed(peer) || peers_[peer].has_hung_up) return false;
  const Peer& relay = peers_[overlay_->next_hop(peer)];
  return relay.has_hung_up || (relay.asked_at && peers_[peer].asked_at);
}

void Watch::tell(int peer, const Notice& notice) {
  if (can_reach(peer)) overlay_->send(peer, encode(notice));
}

void Watch::tell_peers(Notice notice) {
  const bool is_goodbye =
      notice.type == Notice::Type::Goodbye || notice.type == Notice::Type::Rejoining;
  notice.reached = is_goodbye ? finished() : reached_.load();
  for (int peer = 0; peer < std::ssize(peers_); ++peer) {
    notice.messages = is_goodbye ? peers_[peer].finished : peers_[peer].launched;
    tell(peer, notice);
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
  // A link that was cut may take long to notice that it is whole again.
  if (overlay_ && cause.kind == ErrorKind::Timeout) overlay_->channel().distrust_links();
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

void Watch::read_notices() {
  const std::lock_guard reading(reading_);
  std::unique_lock lock(mutex_);
  if (!overlay_) return;
  has_unread_notices_ |= overlay_->collect();
  if (!std::exchange(has_unread_notices_, false)) return;
  for (int peer = 0; peer < std::ssize(peers_); ++peer) {
    while (const auto frame = overlay_ ? overlay_->take(peer) : std::nullopt) {
      // Takes effect before the next frame, so that nobody takes the peer's leaving for the cause.
      if (auto cause = peers_[peer].has_hung_up ? std::nullopt : handle(peer, *frame)) {
        lock.unlock();
        fail(*std::move(cause));
        lock.lock();
      }
      if (const auto launches = std::exchange(launch_frame_, {});
          launches && listeners_.on_launch_frame) {
        const auto listener = listeners_.on_launch_frame;
        lock.unlock();
        listener(peer, *launches);
        lock.lock();
      }
    }
    if (overlay_ && overlay_->state(peer) != Link::State::Open)
      note_hang_up(peer, overlay_->state(peer) == Link::State::Silent);
  }
  news_.notify_all();
}

void Watch::note_hang_up(int peer, bool is_silent) {
  Peer& lost = peers_[peer];
  if (std::exchange(lost.has_hung_up, true) || !(lost.is_connected() || lost.is_rejoining)) return;
  lost.has_died = !is_silent;
  if (lost.is_connected()) {
    lost.state = is_silent ? Peer::State::Silent : Peer::State::Dead;
    lost.lost_at = waking_time();
  }
  if (!overlay_->topology().has_relays()) return;
  // Everyone passes it on, since any relay may be gone too.
  const Notice loss{.type = Notice::Type::Loss,
                    .cause = {is_silent ? ErrorKind::Timeout : ErrorKind::PeerLost},
                    .lost = peer};
  for (const int neighbour : overlay_->neighbours()) tell(neighbour, loss);
}

std::optional<Cause> Watch::handle(int peer, std::string_view frame) {
  Notice notice;
  try {
    notice = Notice::parse(frame);
  } catch (const Error& error) {
    return Cause{ErrorKind::Mismatch, members_[peer].name() + " sent " + error.detail()};
  }
  if (notice.type == Notice::Type::Loss) {
    // A neighbour's end shows on its own link, after its last words.
    if (notice.lost >= 0 && notice.lost < std::ssize(peers_) && is_relayed(notice.lost))
      note_hang_up(notice.lost, notice.cause.kind == ErrorKind::Timeout);
    return std::nullopt;
  }
  if (notice.type == Notice::Type::Launches) {
    launch_frame_ = std::move(notice.cause.detail);
    return std::nullopt;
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
      overlay_->departures()->at(peer) = true;
      sender.is_rejoining = notice.type == Notice::Type::Rejoining;
      sender.has_withdrawn |= !notice.cause.detail.empty();
      if (is_relayed(peer) && !sender.is_rejoining) note_hang_up(peer, /*is_silent=*/false);
      break;
    case Notice::Type::HereIAm:
      sender.asked_at.reset();
      sender.answered_at = Clock::now();
      sender.calls = std::move(notice.calls);
      sender.unreachable = std::move(notice.cause);
      break;
    case Notice::Type::Refusal: note_refusal(notice.refused, peer, notice.cause.detail); break;
    case Notice::Type::WhereAreYou:
      tell(peer, {.type = Notice::Type::HereIAm,
                  .reached = reached_,
                  .cause = find_unreachable(waking_time()),
                  .messages = sender.launched,
                  .calls = latest_calls()});
      break;
    case Notice::Type::Launches:
    case Notice::Type::Loss: break;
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
