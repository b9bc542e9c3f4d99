#include "membership/overlay.h"

#include <utility>

#include "base/wire.h"

namespace dist_c10d {

Overlay::Overlay(std::unique_ptr<Channel> channel, const std::vector<ChannelId>& ids,
                 Topology topology, int rank)
    : channel_(std::move(channel)),
      topology_(std::move(topology)),
      rank_(rank),
      neighbours_(topology_.neighbours(rank)),
      departures_(std::make_shared<Departures>(ids.size())) {
  for (const ChannelId& id : ids) peers_.push_back({id});
  for (const int peer : neighbours_) neighbours_by_link_set_[ids[peer].link_set] = peer;
}

void Overlay::send(int peer, std::string frame, int attachment) {
  const Peer& hop = peers_[next_hop(peer)];
  if (hop.state != Link::State::Open) return;
  channel_->send(hop.id, encode(Routed{rank_, peer, std::move(frame)}), attachment);
}

bool Overlay::collect() {
  std::list<Channel::Arrival> arrivals = channel_->take_arrivals();
  for (Channel::Arrival& arrival : arrivals) {
    const auto found = neighbours_by_link_set_.find(arrival.sender.link_set);
    if (found == neighbours_by_link_set_.end()) continue;
    Peer& neighbour = peers_[found->second];
    const bool concerns_it = arrival.sender == neighbour.id || arrival.sender.number == 0;
    if (!concerns_it || neighbour.state != Link::State::Open) continue;
    try {
      accept(found->second, arrival);
    } catch (const StoreError&) {
      neighbour.state = Link::State::Closed;
    }
  }
  return !arrivals.empty();
}

void Overlay::accept(int neighbour, Channel::Arrival& arrival) {
  peers_[neighbour].state = arrival.state;
  if (arrival.state != Link::State::Open) return;
  auto [origin, target, frame] = decode<Routed>(arrival.frame);
  if (std::min(origin, target) < 0 || std::max(origin, target) >= std::ssize(peers_)) {
    throw StoreError("a frame for no member");
  }
  if (target != rank_) return channel_->send(peers_[target].id, std::move(arrival.frame));
  peers_[origin].frames.push_back(std::move(frame));
  if (arrival.attachment) attachment_ = std::move(arrival.attachment);
}

std::optional<std::string> Overlay::take(int peer) {
  std::list<std::string>& frames = peers_[peer].frames;
  if (frames.empty()) return std::nullopt;
  std::string frame = std::move(frames.front());
  frames.pop_front();
  return frame;
}

}  // namespace dist_c10d
