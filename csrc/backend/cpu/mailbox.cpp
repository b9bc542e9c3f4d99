#include "backend/cpu/mailbox.h"

#include <algorithm>
#include <utility>

#include "dist_c10d/errors.h"

namespace dist_c10d {
namespace {

bool accepts(const Message& receive, int source, const Envelope& envelope) {
  return receive.tag == envelope.tag && (receive.peer == source || receive.peer == kAnySource);
}

}  // namespace

Mailbox::Mailbox(Transport& transport, const Members& members, int rank)
    : transport_(transport), members_(members), rank_(rank), peers_(members.size()) {}

void Mailbox::end(Message& message, std::exception_ptr error, Messages& ended) {
  message.failure = std::move(error);
  ended.push(message);
  --pending_;
}

template <class Wanted>
Message* Mailbox::take_receive(Wanted wanted) {
  Message* receive = receives_.take(wanted);
  if (receive != nullptr) --awaiting(receive->peer);
  return receive;
}

void Mailbox::post(Message& message, Messages& ended) {
  ++pending_;
  if (message.is_send) {
    peers_[message.peer].sends.push(message);
    return advance_sends(message.peer, ended);
  }
  const auto early = std::ranges::find_if(set_aside_, [&](const SetAside& waiting) {
    return accepts(message, waiting.source, waiting.envelope);
  });
  if (early != set_aside_.end()) {
    deliver(*early, message, ended);
    set_aside_.erase(early);
  } else if (auto silence = silence_of(message.peer)) {
    end(message, std::move(silence), ended);
  } else {
    receives_.push(message);
    ++awaiting(message.peer);
  }
}

void Mailbox::advance_pending(Messages& ended) {
  for (int peer = 0; peer < std::ssize(peers_); ++peer) {
    if (peer == rank_) continue;
    advance_sends(peer, ended);
    advance_receives(peer, ended);
  }
}

void Mailbox::advance_sends(int peer, Messages& ended) {
  for (Messages& sends = peers_[peer].sends; !sends.empty();) {
    const Message& next = sends.front();
    const Envelope envelope{static_cast<int32_t>(next.tag), static_cast<int32_t>(next.dtype),
                            next.block.size()};
    try {
      if (!transport_.send(peer, envelope, next.block.bytes, is_receiving(peer))) return;
      end(sends.pop(), nullptr, ended);
    } catch (const std::exception&) {
      end(sends.pop(), std::current_exception(), ended);
    }
  }
}

void Mailbox::advance_receives(int peer, Messages& ended) {
  Peer& from = peers_[peer];
  if (from.silence) return;
  try {
    while ((from.filling || from.awaiting + awaiting_anyone_ > 0) && read_one(peer, ended)) {
    }
  } catch (const std::exception&) {
    from.silence = std::current_exception();
    if (from.filling) end(*std::exchange(from.filling, nullptr), from.silence, ended);
    const auto is_hopeless = [&](const Message& receive) { return bool(silence_of(receive.peer)); };
    while (Message* receive = take_receive(is_hopeless)) end(*receive, from.silence, ended);
  }
}

bool Mailbox::read_one(int peer, Messages& ended) {
  Peer& from = peers_[peer];
  if (!from.filling && !from.setting_aside) {
    // A member leaves after its last send, so this comes before the look.
    const bool had_left = from.has_left;
    const Envelope* envelope = transport_.peek(peer);
    if (envelope == nullptr && had_left) throw Disconnected(peer, "it is shutting down");
    if (envelope == nullptr) return false;
    from.filling =
        take_receive([&](const Message& receive) { return accepts(receive, peer, *envelope); });
    if (from.filling) {
      from.filling->peer = peer;
      check_fit(*envelope, peer, *from.filling);
    } else {
      from.setting_aside = {peer, *envelope, std::vector<std::byte>(envelope->size)};
    }
  }

  if (from.filling) {
    if (!transport_.receive(peer, from.filling->block.bytes)) return false;
    end(*std::exchange(from.filling, nullptr), nullptr, ended);
    return true;
  }
  if (!transport_.receive(peer, from.setting_aside->payload)) return false;
  SetAside message = *std::exchange(from.setting_aside, std::nullopt);
  // Its receive may have been posted meanwhile.
  if (Message* receive =
          take_receive([&](const Message& r) { return accepts(r, peer, message.envelope); })) {
    deliver(message, *receive, ended);
  } else {
    set_aside_.push_back(std::move(message));
  }
  return true;
}

void Mailbox::deliver(const SetAside& message, Message& receive, Messages& ended) {
  receive.peer = message.source;
  try {
    check_fit(message.envelope, message.source, receive);
  } catch (const Mismatch&) {
    return end(receive, std::current_exception(), ended);
  }
  copy_bytes(message.payload, receive.block.bytes.data());
  end(receive, nullptr, ended);
}

void Mailbox::check_fit(const Envelope& envelope, int source, const Message& receive) const {
  const auto dtype = static_cast<c10::ScalarType>(envelope.dtype);
  if (dtype == receive.dtype && envelope.size == receive.block.size()) [[likely]]
    return;
  throw Mismatch(members_[source].name(), " sent ", envelope.size / c10::elementSize(dtype), " ",
                 dtype, " elements with tag ", envelope.tag, ", but ", members_[rank_].name(),
                 " expected ", receive.block.size() / c10::elementSize(receive.dtype), " ",
                 receive.dtype, " elements");
}

std::exception_ptr Mailbox::silence_of(int source) const {
  if (source != kAnySource) return peers_[source].silence;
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
    while (!peer.sends.empty()) ended.push(peer.sends.pop());
    if (peer.filling) ended.push(*std::exchange(peer.filling, nullptr));
  }
  while (!receives_.empty()) ended.push(receives_.pop());
  pending_ = 0;
}

}  // namespace dist_c10d
