#include "membership/watch.h"

#include "membership/protocol.h"

namespace dist_c10d {
namespace {

using Type = Notice::Type;

Cause malformed(const Member& sender, const Error& error) {
  return {ErrorKind::Mismatch, sender.name() + " sent " + error.detail()};
}

Notice read_notice(const Member& sender, std::string_view frame) {
  try {
    return Notice::parse(frame);
  } catch (const Error& error) {
    return {.type = Type::Failure, .cause = malformed(sender, error)};
  }
}

/// The protocol uses them under the watch's lock, and is stopped before the overlay goes.
Protocol::Links links_over(Overlay* overlay, const Watch::Listeners& listeners) {
  return {overlay ? &overlay->topology() : nullptr,
          [=](int peer, const Notice& notice) { overlay->send(peer, encode(notice)); },
          [=](int neighbour) { return overlay->has_link(neighbour, awaits_acknowledgement); },
          [&listeners] { return listeners.latest_calls(); }};
}

/// Why the peer's last answer does not show where it is, or null.
const char* describe_absence(const Liveness::Peer& peer, bool is_hidden, Clock::time_point pinged) {
  if (peer.has_died) return "exited";
  if (peer.state == Liveness::State::Silent) return "is on a host that has gone silent";
  if (peer.state == Liveness::State::Left)
    return peer.is_rejoining ? "is reconnecting" : "has left";
  if (peer.answered_at >= pinged) return nullptr;
  return is_hidden ? "cannot be asked, since its relay does not answer" : "does not answer";
}

std::string describe_calls(const std::vector<CallState>& calls, const Liveness& liveness,
                           int64_t own_reached) {
  std::vector<std::string> parts;
  for (const CallState& call : calls) {
    std::string& part = parts.emplace_back(call.text);
    if (!call.is_running) continue;
    if (call.number == 0)
      part += ", waiting for " + (call.root < 0 ? "any rank" : name_ranks({call.root}));
    std::vector<int> late;
    for (const Liveness::Peer& peer : liveness.peers()) {
      const int64_t reached = peer.rank == liveness.rank() ? own_reached : peer.reached;
      if (reached < call.number && !liveness.is_hidden(peer))
        late.push_back(liveness.members()[peer.rank].global_rank);
    }
    if (!late.empty()) part += ", waiting for " + name_ranks(late);
  }
  return calls.empty() ? "has made no call" : join(parts, "; ");
}

}  // namespace

Watch::Watch(Members members, int rank, std::unique_ptr<Overlay> overlay)
    : members_(std::move(members)),
      rank_(rank),
      has_links_(overlay != nullptr),
      overlay_(std::move(overlay)),
      protocol_(std::make_unique<Protocol>(members_, rank, position_,
                                           links_over(overlay_.get(), listeners_))) {}

Watch::~Watch() = default;

void Watch::start(Duration timeout, Listeners listeners, std::string heading) {
  const MutexLock lock(mutex_);
  timeout_ = timeout;
  listeners_ = std::move(listeners);
  heading_ = std::move(heading);
  start_monitoring(shared_from_this());
}

void Watch::announce(Notice::Type departure) {
  const MutexLock lock(mutex_);
  protocol_->tell_all({.type = departure});
}

bool Watch::say_goodbye(bool is_rejoining) {
  const MutexLock lock(mutex_);
  protocol_->recovery.set_rejoining(is_rejoining);
  protocol_->tell_all({.type = is_rejoining ? Type::Rejoining : Type::Goodbye});
  listeners_ = {};
  protocol_->first_cause.offer({ErrorKind::Aborted, "the group was shut down"}, /*finished=*/0);
  return failed_.exchange(true);
}

void Watch::stop(Duration linger) {
  MutexLock lock(mutex_);
  if (protocol_->recovery.is_rejoining()) protocol_->tell_all({.type = Type::Goodbye});
  Liveness& liveness = protocol_->liveness;
  const auto is_there = [&](const auto& peer) {
    return peer.is_connected() && liveness.can_reach(peer);
  };
  news_.wait_for(mutex_, linger, [&] { return std::ranges::none_of(liveness.peers(), is_there); });
  liveness.stop();
  const std::unique_ptr<Overlay> hanging_up = std::move(overlay_);
  stop_monitoring(*this);
  lock.unlock();
}

std::optional<Cause> Watch::cause() const {
  const MutexLock lock(mutex_);
  return protocol_->first_cause.in_effect();
}

Cause Watch::fail(Cause cause) {
  MutexLock lock(mutex_);
  const bool is_news = protocol_->fail(std::move(cause));
  Cause first = *protocol_->first_cause.known();
  if (is_news) failed_ = true;
  // A link that was cut may take long to notice that it is whole again.
  if (is_news && overlay_ && first.kind == ErrorKind::Timeout) overlay_->distrust_links();
  const auto on_failure = is_news ? std::exchange(listeners_.on_failure, nullptr) : nullptr;
  lock.unlock();
  if (on_failure) on_failure();
  news_.notify_all();
  return first;
}

Cause Watch::fail_for_disconnection(int peer, const std::string& symptom, bool in_collective) {
  MutexLock lock(mutex_);
  const Liveness::Peer* other = has_links_ ? &protocol_->liveness.peers()[peer] : nullptr;
  const auto is_gone = [&] { return other && other->state != Liveness::State::Present; };
  news_.wait_for(mutex_, timing::kWaitForExplanation,
                 [&]() REQUIRES(mutex_) { return protocol_->first_cause.known() || is_gone(); });
  const Cause unexplained{ErrorKind::PeerLost,
                          "lost the connection to " + members_[peer].name() + ": " + symptom,
                          {members_[peer].global_rank}};
  Cause cause = protocol_->first_cause.postponed().value_or(
      is_gone() ? protocol_->liveness.cause_of_loss(*other) : unexplained);
  if (in_collective) cause.after_collective = 0;  // It is past saving.
  lock.unlock();
  return fail(std::move(cause));
}

Cause Watch::fail_for_fault(const std::exception& fault, ErrorKind kind) {
  MutexLock lock(mutex_);
  news_.wait_for(mutex_, timing::kWaitForExplanation, [&] { return has_failed(); });
  Cause cause = protocol_->first_cause.postponed().value_or(own_failure(fault, kind));
  cause.after_collective = 0;
  lock.unlock();
  return fail(std::move(cause));
}

uint64_t Watch::set_alarm(Awaited awaited, Duration timeout) {
  const MutexLock lock(mutex_);
  return protocol_->deadlines.set(awaited, timeout);
}

void Watch::cancel_alarm(uint64_t alarm) {
  const MutexLock lock(mutex_);
  protocol_->deadlines.cancel(alarm);
}

uint64_t Watch::begin_launch(Awaited awaited, MessageCounts messages, Duration timeout) {
  const MutexLock lock(mutex_);
  return protocol_->launches.begin(awaited, messages, timeout);
}

std::optional<Cause> Watch::end_launch(uint64_t alarm) {
  MutexLock lock(mutex_);
  const Deadlines::Alarm& launch = protocol_->deadlines.find(alarm);
  std::optional<Cause> failure =
      has_failed() ? protocol_->first_cause.in_effect() : protocol_->launches.find_failure(launch);
  if (!failure) protocol_->launches.note_success(launch);
  protocol_->deadlines.cancel(alarm);
  lock.unlock();
  return failure ? std::optional(fail(*std::move(failure))) : std::nullopt;
}

bool Watch::is_in_doubt(uint64_t alarm) {
  const MutexLock lock(mutex_);
  return protocol_->launches.is_in_doubt(alarm);
}

void Watch::announce_refusal(int64_t number, const std::string& call) {
  constexpr size_t kMostBytes = 512;
  if (!has_links_) return;
  const std::string detail =
      "the ranks disagree: " + self().name() + " refused " +
      call.substr(0, call.size() <= kMostBytes ? kMostBytes : call.rfind(' ', kMostBytes));
  const MutexLock lock(mutex_);
  protocol_->launches.note_refusal(number, rank_, detail);
  protocol_->tell_all({.type = Type::Refusal, .refused = number, .text = detail});
}

void Watch::send_launch_frame(int peer, std::string frame) {
  const MutexLock lock(mutex_);
  protocol_->tell(peer, {.type = Type::Launches, .text = std::move(frame)});
}

bool Watch::has_lost_relay(int peer) const {
  const MutexLock lock(mutex_);
  const int hop = has_links_ ? protocol_->liveness.peers()[peer].next_hop : peer;
  return hop != peer && protocol_->liveness.peers()[hop].state == Liveness::State::Left;
}

Locked<Recovery> Watch::recovery() NO_THREAD_SAFETY_ANALYSIS {
  return {std::unique_lock(mutex_), protocol_->recovery};
}

void Watch::ping() {
  const MutexLock lock(mutex_);
  for (const int peer : protocol_->liveness.ping(waking_time()))
    protocol_->tell(peer, {.type = Type::Ping});
}

void Watch::wait_for_pongs(Clock::time_point limit) {
  const MutexLock lock(mutex_);
  news_.wait_until(mutex_, limit,
                   [&]() REQUIRES(mutex_) { return protocol_->liveness.have_all_answered(); });
}

void Watch::read_notices() {
  const MutexLock reading(reading_);
  MutexLock lock(mutex_);
  if (!overlay_) return;
  has_unread_notices_ |= overlay_->collect();
  if (!std::exchange(has_unread_notices_, false)) return;
  for (int peer = 0; peer < std::ssize(members_); ++peer) {
    while (const auto frame = overlay_ ? overlay_->take(peer) : std::nullopt) {
      if (protocol_->liveness.peers()[peer].has_hung_up) continue;
      const Notice notice = read_notice(members_[peer], *frame);
      protocol_->receive(peer, notice, waking_time());
      if (notice.is_goodbye()) overlay_->departures()->at(peer) = true;
      if (protocol_->liveness.peers()[peer].has_retired() && listeners_.on_departure)
        listeners_.on_departure(peer);
      const auto listener = notice.type == Type::Launches ? listeners_.on_launch_frame : nullptr;
      // A cause takes effect before the next frame, lest the peer's leaving be taken for it.
      lock.unlock();
      if (notice.type == Type::Failure) fail(notice.cause);
      try {
        if (listener) listener(peer, notice.text);
      } catch (const Error& error) {
        fail(malformed(members_[peer], error));
      }
      lock.lock();
    }
    if (const auto state = overlay_ ? overlay_->state(peer) : Link::State::Open;
        state != Link::State::Open)
      protocol_->hang_up(peer, state == Link::State::Silent, waking_time());
  }
  news_.notify_all();
}

void Watch::catch_up() {
  Overlay::read_links();
  read_notices();
}

void Watch::tick() {
  if (has_failed()) return;
  MutexLock lock(mutex_);
  auto cause = protocol_->tick(timeout_, waking_time());
  lock.unlock();
  if (cause) fail(*std::move(cause));
}

std::string Watch::report(Clock::time_point pinged) const {
  const MutexLock lock(mutex_);
  const Liveness& liveness = protocol_->liveness;
  std::string text = heading_ + '\n';
  if (const auto& cause = protocol_->first_cause.in_effect())
    text += "  failed: " + printable(cause->text()) + '\n';
  for (int rank = 0; rank < std::ssize(members_); ++rank) {
    const char* absence = protocol_->recovery.is_rejoining() ? "is reconnecting" : nullptr;
    const Liveness::Peer* peer = has_links_ && rank != rank_ ? &liveness.peers()[rank] : nullptr;
    if (rank != rank_)
      absence =
          peer ? describe_absence(*peer, liveness.is_hidden(*peer), pinged) : "is not watched";
    text += "  " + members_[rank].name() + ": ";
    text += absence ? absence
                    : describe_calls(peer ? peer->calls : listeners_.latest_calls(), liveness,
                                     position_.reached);
    text += '\n';
  }
  return text;
}

}  // namespace dist_c10d
