// A message over a network is an envelope and a payload, even if it is empty. So a send ends only
// when its receiver has seen its envelope, and once a member has left, none of its messages is on
// the way.
#include "transport/network/network_transport.h"

namespace dist_c10d {

auto NetworkTransport::locally(int peer, auto call) {
  try {
    const uint64_t before = near_messages_->moves();
    const auto result = call(*near_messages_, placement_->local_rank(peer));
    moves_ += near_messages_->moves() - before;
    return result;
  } catch (const Disconnected& lost) {
    throw Disconnected(peer, lost.what());
  }
}

bool NetworkTransport::send(int peer, const Envelope& envelope, ConstBytes payload,
                            bool is_receiving) {
  if (is_near(peer)) {
    return locally(peer, [&](Transport& near, int to) {
      return near.send(to, envelope, payload, is_receiving);
    });
  }
  Peer& to = peers_[peer];
  if (!to.is_sending) {
    to.outgoing = envelope;
    post_transfer(to.envelope.sending({peer, Lane::Envelope}, bytes_of(to.outgoing)));
    post_transfer(to.sending.sending({peer, Lane::Payload},
                                     payload.empty() ? bytes_of(to.tokens[0]) : payload));
    to.is_sending = true;
  }
  moves_ += poll();
  return to.envelope.has_ended && finish(to.sending, to.is_sending);
}

const Envelope* NetworkTransport::peek(int peer) {
  if (is_near(peer))
    return locally(peer, [](Transport& near, int from) { return near.peek(from); });
  const std::list<Envelope>& arrived = peers_[peer].arrived;
  moves_ += poll();
  while (listener_.has_ended && listener_.symptom.empty()) {
    if (!listener_.bytes.empty()) peers_[listener_.label.peer].arrived.push_back(heard_);
    post_transfer(listener_.receiving({kAnyPeer, Lane::Envelope}, bytes_of(heard_)));
    ++moves_;
  }
  if (!arrived.empty()) return &arrived.front();
  if (listener_.has_ended && !listener_.symptom.empty())
    throw Disconnected(peer, listener_.symptom);
  return nullptr;
}

bool NetworkTransport::receive(int peer, Bytes payload) {
  if (is_near(peer))
    return locally(peer, [&](Transport& near, int from) { return near.receive(from, payload); });
  Peer& from = peers_[peer];
  if (!std::exchange(from.is_receiving, true)) {
    from.arrived.pop_front();
    post_transfer(from.receiving.receiving({peer, Lane::Payload},
                                           payload.empty() ? bytes_of(from.tokens[1]) : payload));
  }
  moves_ += poll();
  return finish(from.receiving, from.is_receiving);
}

bool NetworkTransport::finish(const Transfer& payload, bool& is_busy) {
  if (!payload.has_ended) return false;
  is_busy = false;
  ++moves_;
  return payload.test();
}

}  // namespace dist_c10d
