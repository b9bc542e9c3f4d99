#include "backend/cpu/mailbox.h"

#include <algorithm>
#include <utility>

#include "dist_c10d/errors.h"

namespace dist_c10d {
namespace {

using enum Envelope::Kind;

constexpr size_t kMostSetAsideForEachPeer = size_t{16} << 20;
constexpr size_t kSentBetweenLooks = size_t{1} << 20;

/// The memory that a message takes while it is set aside.
size_t footprint(size_t payload) {
  constexpr size_t kBookkeeping = 128;
  return payload + kBookkeeping;
}

}  // namespace

Mailbox::Mailbox(Transport& transport, const Members& members, int rank)
    : transport_(transport), members_(members), rank_(rank), peers_(members.size()) {}

void Mailbox::end(Message& message, std::exception_ptr error, Messages& ended) {
  message.failure = std::move(error);
  ended.push(message);
  --pending_;
}

Message* Mailbox::take_receive(int source, int64_t tag) {
  Message* receive = receives_.take(source, tag);
  if (receive != nullptr) --awaiting(receive->peer);
  return receive;
}

void Mailbox::post(Message& message, Messages& ended) {
  ++pending_;
  if (message.is_send) {
    peers_[message.peer].outbox.add(message);
    return advance_sends(message.peer, ended);
  }
  if (arrivals_ != 0 && match_early(message, ended)) return;
  if (auto silence = silence_of(message.peer)) return end(message, std::move(silence), ended);
  receives_.add(message);
  ++awaiting(message.peer);
}

[[gnu::flatten]] Attempt Mailbox::try_move(const Message& message) {
  Peer& with = peers_[message.peer];
  const Bytes bytes = message.block.bytes;
  if (with.outbox.has_more()) return Attempt::Declined;
  if (!message.is_send) {
    if (with.arriving || !with.set_aside.empty() || with.silence) return Attempt::Declined;
    const Attempt attempt = transport_.try_receive(message.peer, envelope_of(message), bytes);
    if (attempt != Attempt::Declined) with.sent_unheard = 0;
    return attempt;
  }
  const size_t sent = with.sent_since_look + footprint(bytes.size());
  if (with.outbox.is_throttled() || sent >= kSentBetweenLooks || is_awaited(with))
    return Attempt::Declined;
  const Attempt attempt = transport_.try_send(message.peer, envelope_of(message), bytes);
  if (attempt == Attempt::Done) with.sent_since_look = sent;
  return attempt;
}

bool Mailbox::match_early(Message& receive, Messages& ended) {
  const bool from_anyone = receive.peer == kAnyPeer;
  const int last = from_anyone ? static_cast<int>(peers_.size()) - 1 : receive.peer;
  std::optional<int> source;
  std::multimap<int64_t, Arrival>::iterator oldest;
  for (int peer = from_anyone ? 0 : receive.peer; peer <= last; ++peer) {
    const auto first = peers_[peer].set_aside.lower_bound(receive.tag);
    if (first == peers_[peer].set_aside.end() || first->first != receive.tag) continue;
    if (source && oldest->second.order < first->second.order) continue;
    source = peer;
    oldest = first;
  }
  if (!source) return false;
  Peer& from = peers_[*source];
  const auto early = from.set_aside.extract(oldest);
  from.bytes_set_aside -= footprint(early.mapped().payload.size());
  deliver(*source, early.mapped(), receive, ended);
  return true;
}

[[gnu::noinline]] void Mailbox::advance_pending(Messages& ended) {
  for (int peer = 0; peer < std::ssize(peers_); ++peer) {
    if (peer == rank_) continue;
    advance_sends(peer, ended);
    if (!is_awaited(peers_[peer])) continue;
    advance_receives(peer, ended);
    advance_sends(peer, ended);  // What was read may need an answer.
  }
}

void Mailbox::advance_sends(int peer, Messages& ended) {
  Peer& to = peers_[peer];
  while (to.outbox.has_more()) {
    Message* send = nullptr;
    if (!to.outbox.advance(transport_, peer, /*is_receiving=*/is_awaited(to), send)) return;
    if (send == nullptr) continue;
    to.sent_since_look += footprint(send->block.size());
    end(*send, send->failure, ended);
    if (to.sent_since_look < kSentBetweenLooks) continue;
    to.sent_unheard += std::exchange(to.sent_since_look, 0);
    advance_receives(peer, ended);
  }
}

bool Mailbox::is_awaited(const Peer& from) const {
  return from.filling != nullptr || from.awaiting + awaiting_anyone_ > 0 ||
         !from.accepted.empty() || from.outbox.awaits_acceptance() ||
         from.sent_unheard >= kMostSetAsideForEachPeer;
}

void Mailbox::advance_receives(int peer, Messages& ended) {
  Peer& from = peers_[peer];
  if (from.silence) return;
  try {
    // A notice goes first. A peer that sends as fast as this reads would never get its throttle.
    while (read_one(peer, ended) && is_awaited(from) && !from.outbox.has_reply()) {
    }
  } catch (const std::exception&) {
    from.silence = std::current_exception();
    on_silence(peer, ended);
  }
}

[[gnu::noinline]] void Mailbox::on_silence(int peer, Messages& ended) {
  Peer& from = peers_[peer];
  from.outbox.on_silence();
  if (from.filling) end(*std::exchange(from.filling, nullptr), from.silence, ended);
  for (const auto& [offer, receive] : std::exchange(from.accepted, {}))
    end(*receive, from.silence, ended);
  const auto is_hopeless = [&](const Message& receive) { return bool(silence_of(receive.peer)); };
  for (Messages hopeless = receives_.take_all(is_hopeless); !hopeless.empty();) {
    --awaiting(hopeless.front().peer);
    end(hopeless.pop(), from.silence, ended);
  }
}

bool Mailbox::read_one(int peer, Messages& ended) {
  Peer& from = peers_[peer];
  if (!from.filling && !from.arriving && !open_next(peer)) return false;
  if (from.filling) {
    if (!transport_.receive(peer, from.filling->block.bytes)) return false;
    end(*std::exchange(from.filling, nullptr), nullptr, ended);
  } else {
    if (!transport_.receive(peer, from.arriving->payload)) return false;
    on_arrival(peer, *std::exchange(from.arriving, std::nullopt), ended);
  }
  return true;
}

bool Mailbox::open_next(int peer) {
  Peer& from = peers_[peer];
  // A member leaves after its last send, so this comes before the look.
  const bool had_left = from.has_left;
  const Envelope* envelope = transport_.peek(peer);
  if (envelope == nullptr) {
    if (had_left) throw Disconnected(peer, "it is shutting down");
    from.sent_unheard = 0;
    return false;
  }
  if (envelope->kind == Whole) {
    if (!is_awaited(from)) return false;
    from.filling = take_receive(peer, envelope->tag);
    if (from.filling != nullptr) {
      from.sent_unheard = 0;
      address(*from.filling, peer, *envelope);
      return true;
    }
  } else if (envelope->kind == Payload) {
    if (const auto accepted = from.accepted.extract(envelope->tag)) {
      from.filling = accepted.mapped();
      return true;
    }
  }
  from.arriving = {*envelope, std::vector<std::byte>(envelope->kind == Offer ? 0 : envelope->size)};
  const size_t held = from.bytes_set_aside + footprint(from.arriving->payload.size());
  if (held > kMostSetAsideForEachPeer && !std::exchange(from.is_throttled, true))
    from.outbox.add(Envelope{.kind = Throttle});
  return true;
}

void Mailbox::on_arrival(int peer, Arrival arrival, Messages& ended) {
  Peer& from = peers_[peer];
  switch (arrival.envelope.kind) {
    case Acceptance: return from.outbox.on_acceptance(arrival.envelope);
    case Throttle: return from.outbox.on_throttle();
    case Payload: return;  // It was not accepted, and came because this member is leaving.
    case Offer: arrival.offer = from.offers++; break;
    case Whole: break;
  }
  const int64_t tag = arrival.envelope.tag;
  // For a whole message, the receive may have been posted meanwhile.
  if (Message* receive = take_receive(peer, tag)) return deliver(peer, arrival, *receive, ended);
  arrival.order = ++arrivals_;
  from.bytes_set_aside += footprint(arrival.payload.size());
  from.set_aside.emplace(tag, std::move(arrival));
}

void Mailbox::deliver(int source, const Arrival& arrival, Message& receive, Messages& ended) {
  try {
    address(receive, source, arrival.envelope);
  } catch (const Mismatch&) {
    return end(receive, std::current_exception(), ended);
  }
  if (arrival.envelope.kind == Whole) {
    copy_bytes(arrival.payload, receive.block.bytes.data());
    return end(receive, nullptr, ended);
  }
  Peer& from = peers_[source];
  if (from.silence) return end(receive, from.silence, ended);
  from.is_throttled &= from.bytes_set_aside > kMostSetAsideForEachPeer / 2;
  from.accepted[arrival.offer] = &receive;
  from.outbox.add(Envelope{.tag = static_cast<int32_t>(arrival.offer),
                           .kind = Acceptance,
                           .has_room = !from.is_throttled});
}

void Mailbox::address(Message& receive, int source, const Envelope& envelope) const {
  receive.peer = source;
  receive.needs_gradient = envelope.needs_gradient;
  const auto dtype = static_cast<c10::ScalarType>(envelope.dtype);
  if (dtype == receive.dtype && envelope.size == receive.block.size()) [[likely]]
    return;
  throw Mismatch(members_[source].name(), " sent ", envelope.size / c10::elementSize(dtype), " ",
                 dtype, " elements with tag ", envelope.tag, ", but ", members_[rank_].name(),
                 " expected ", receive.block.size() / c10::elementSize(receive.dtype), " ",
                 receive.dtype, " elements");
}

std::exception_ptr Mailbox::silence_of(int source) const {
  if (source != kAnyPeer) return peers_[source].silence;
  std::exception_ptr reason;
  for (int peer = 0; peer < std::ssize(peers_); ++peer) {
    if (peer == rank_) continue;
    if (!peers_[peer].silence) return nullptr;
    reason = peers_[peer].silence;
  }
  return reason;
}

void Mailbox::abandon(Messages& ended) {
  for (Peer& peer : peers_) {
    peer.outbox.abandon(ended);
    if (peer.filling) ended.push(*std::exchange(peer.filling, nullptr));
    for (const auto& [offer, receive] : std::exchange(peer.accepted, {})) ended.push(*receive);
  }
  for (Messages rest = receives_.take_all([](const Message&) { return true; }); !rest.empty();)
    ended.push(rest.pop());
  pending_ = 0;
}

}  // namespace dist_c10d
