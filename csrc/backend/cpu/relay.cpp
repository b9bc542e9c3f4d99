#include "backend/cpu/relay.h"

#include <algorithm>

namespace dist_c10d {

void Relay::plan(const Collective& call) {
  const Placement& placement = transport_.placement();
  const int last = placement.size() - 1;
  const auto to_all = [&](int origin, BetweenHosts shape) {
    const Block& block = origin == rank_ ? call.sends[origin] : call.receives[origin];
    legs_.emplace_back(origin, find_route(placement, origin, rank_, shape), block.bytes);
  };
  const auto from = [&](int origin) {
    legs_.emplace_back(origin, Route{origin}, call.receives[origin].bytes);
  };

  if (is_reduction(call.primitive)) {
    if (rank_ == last) return;
    return call.primitive == Primitive::AllReduce ? to_all(last, BetweenHosts::Chain) : from(last);
  }
  if (call.primitive == Primitive::Broadcast) return to_all(call.root, BetweenHosts::Chain);
  for (int distance = 0; distance <= last; ++distance) {
    const int peer = (rank_ + distance) % placement.size();
    if (call.primitive == Primitive::AllGather) {
      to_all(peer, BetweenHosts::Star);
    } else if (peer != rank_) {
      from(peer);
      legs_.emplace_back(rank_, Route{.to = {peer}}, call.sends[peer].bytes);
    }
  }
}

void Relay::start(const Collective& call, size_t offset) {
  legs_.clear();
  plan(call);
  size_t longest = 0;
  for (const Leg& leg : legs_) longest = std::max(longest, leg.bytes.size());
  // Every piece has its place in the caller's tensors, so all can be posted at once.
  for (size_t at = offset; at < longest; at += kPieceBytes) {
    for (Leg& leg : legs_) {
      const Bytes piece = clip(leg.bytes, at, kPieceBytes);
      if (piece.empty()) continue;
      if (leg.route.from) {
        const Transfer::Label source{*leg.route.from, Lane::Block, leg.origin};
        transport_.post(leg.receives.emplace_back().receiving(source, piece));
      } else {
        pass_on(leg, piece);
      }
    }
  }
  if (is_reduction(call.primitive)) return;
  const Bytes own = clip(call.receives[rank_].bytes, offset, SIZE_MAX);
  copy_bytes(clip(call.sends[rank_].bytes, offset, own.size()), own.data());
}

void Relay::pass_on(const Leg& leg, ConstBytes piece) {
  for (const int peer : leg.route.to) {
    transport_.post(sends_.emplace_back().sending({peer, Lane::Block, leg.origin}, piece));
  }
}

bool Relay::advance() {
  bool has_all = true;
  for (Leg& leg : legs_) {
    for (; !leg.receives.empty() && leg.receives.front().test(); leg.receives.pop_front()) {
      pass_on(leg, leg.receives.front().bytes);
    }
    has_all &= leg.receives.empty();
  }
  while (!sends_.empty() && sends_.front().test()) sends_.pop_front();
  return has_all && sends_.empty();
}

}  // namespace dist_c10d
