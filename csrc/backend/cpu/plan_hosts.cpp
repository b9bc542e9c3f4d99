#include "backend/cpu/planners.h"
#include "backend/cpu/reduce.h"

namespace dist_c10d {
namespace {

/// One member's part of the way that a block takes. One that is for all enters each host once, at a
/// gate, and goes from there through the host's members in turn.
struct Route {
  /// Nobody, for the block's origin.
  std::optional<int> from;
  c10::SmallVector<int, 2> to;
};

Route find_route(const Task& task, int origin) {
  // The chain's last rank sends each of these results straight to the one member that wants it.
  if (task.call.primitive == Primitive::Reduce || task.call.primitive == Primitive::ReduceScatter)
    return {.from = origin};
  const Placement& placement = *task.transport.hosts;
  const int hosts = placement.hosts();
  const auto at = [&](int host, int position) {
    const std::vector<int>& members = placement.members_on(host % hosts);
    return members[position % members.size()];
  };
  // The members of a host take turns as the gate, by origin.
  const auto gate = [&](int host) { return at(host, placement.local_rank(origin)); };

  const int home = placement.host_of(origin);
  const int host = placement.host_of(task.rank);
  const int position = placement.local_rank(task.rank);
  Route route;
  if (task.rank != gate(host)) {
    route.from = at(host, position + static_cast<int>(placement.members_on(host).size()) - 1);
  } else if (task.call.primitive != Primitive::AllGather) {
    // Each host passes it to the next, so that none sends more than one copy.
    if (host != home) route.from = gate(host + hosts - 1);
    if ((host + 1) % hosts != home) route.to.push_back(gate(host + 1));
  } else if (host != home) {
    // Every host has a block to send, so it costs no more for the origin to send it to each.
    route.from = origin;
  } else {
    for (int distance = 1; distance < hosts; ++distance) route.to.push_back(gate(host + distance));
  }
  if (at(host, position + 1) != gate(host)) route.to.push_back(at(host, position + 1));
  return route;
}

void reset(Exchange& exchange, Lane lane, int origin) {
  exchange.lane = lane;
  exchange.origin = origin;
  exchange.parcels.clear();
}

void receive(Exchange& exchange, Lane lane, int origin, std::optional<int> from, Bytes bytes) {
  reset(exchange, lane, origin);
  if (from) exchange.parcels.push_back({*from, {}, bytes.size(), bytes.data()});
}

void send(Exchange& exchange, Lane lane, int origin, c10::ArrayRef<int> to, ConstBytes bytes) {
  reset(exchange, lane, origin);
  for (const int peer : to) exchange.parcels.push_back({peer, bytes});
}

}  // namespace

void plan_relay(const Task& task, int origin, size_t number, Step& step) {
  const Piece piece(task, number + 1);
  const Bytes bytes = piece.of(task.call.receives[origin]);
  const Route route = find_route(task, origin);
  receive(step.first, Lane::Block, origin, route.from, bytes);
  step.arithmetic = Step::Arithmetic::None;
  if (route.from) return send(step.second, Lane::Block, origin, route.to, bytes);

  const ConstBytes own = piece.of(task.call.sends[origin]);
  send(step.second, Lane::Block, origin, route.to, own);
  step.second.parcels.push_back({origin, own, bytes.size(), bytes.data(), own.data()});
}

void plan_chain(const Task& task, int /*origin*/, size_t number, Step& step) {
  const Collective& call = task.call;
  const int last = task.size() - 1;
  // The member that gets the result first. Where there are several they take turns, so that none
  // gets all its results at once.
  int owner = call.primitive == Primitive::Reduce ? call.root : last;
  if (call.primitive == Primitive::ReduceScatter) {
    owner = static_cast<int>(number % task.size());
    number /= task.size();
  }
  const Piece piece(task, number + 1);
  step.term = piece.of(call.sends[owner]);
  step.partial = step.scratch(partial_size(step.term.size(), call.dtype));
  receive(step.first, Lane::Partial, 0,
          task.rank == 0 ? std::nullopt : std::optional(task.rank - 1), step.partial);
  if (task.rank != last) {
    step.arithmetic = Step::Arithmetic::Accumulate;
    return send(step.second, Lane::Partial, 0, task.rank + 1, step.partial);
  }
  step.arithmetic = Step::Arithmetic::Conclude;
  step.result =
      owner == last ? piece.of(call.receives[last]) : step.partial.first(step.term.size());
  const Route route =
      call.primitive == Primitive::AllReduce ? find_route(task, last) : Route{.to = {owner}};
  send(step.second, Lane::Block, last, route.to, step.result);
}

}  // namespace dist_c10d
