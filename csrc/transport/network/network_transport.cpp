// Even an empty message has a payload. So a send ends only when its receiver has seen its envelope,
// and once a member has left, none of its messages is on the way.
#include "transport/network/network_transport.h"

#include <utility>

namespace dist_c10d {

bool NetworkTransport::send(int peer, const Envelope& envelope, ConstBytes payload,
                            bool /*is_receiving*/) {
  Peer& to = peers_[peer];
  if (!to.is_sending) {
    to.outgoing = envelope;
    network_->post(to.envelope.sending({peer, Lane::Envelope}, bytes_of(to.outgoing)));
    network_->post(to.sending.sending({peer, Lane::Payload},
                                      payload.empty() ? bytes_of(to.tokens[0]) : payload));
    to.is_sending = true;
  }
  poll_network();
  return to.envelope.has_ended && finish(to.sending, to.is_sending);
}

const Envelope* NetworkTransport::peek(int peer) {
  const std::list<Envelope>& arrived = peers_[peer].arrived;
  poll_network();
  while (listener_.has_ended && listener_.symptom.empty()) {
    if (!listener_.bytes.empty()) peers_[listener_.label.peer].arrived.push_back(heard_);
    network_->post(listener_.receiving({kAnyone, Lane::Envelope}, bytes_of(heard_)));
    ++moves_;
  }
  if (!arrived.empty()) return &arrived.front();
  if (listener_.has_ended && !listener_.symptom.empty())
    throw Disconnected(peer, listener_.symptom);
  return nullptr;
}

bool NetworkTransport::receive(int peer, Bytes payload) {
  Peer& from = peers_[peer];
  if (!std::exchange(from.is_receiving, true)) {
    from.arrived.pop_front();
    network_->post(from.receiving.receiving({peer, Lane::Payload},
                                            payload.empty() ? bytes_of(from.tokens[1]) : payload));
  }
  poll_network();
  return finish(from.receiving, from.is_receiving);
}

bool NetworkTransport::finish(const Transfer& payload, bool& is_busy) {
  if (!payload.has_ended) return false;
  is_busy = false;
  ++moves_;
  return payload.test();
}

}  // namespace dist_c10d
