// The way by which a large block reaches every member. It enters each host once, at a gate, and
// goes from there through the host's members in turn.
#pragma once

#include <c10/util/SmallVector.h>

#include <optional>

#include "membership/placement.h"

namespace dist_c10d {

/// One member's part of the way.
struct Route {
  /// Nobody, for the block's origin.
  std::optional<int> from;
  c10::SmallVector<int, 2> to;
};

enum class BetweenHosts : uint8_t {
  /// Each passes it to the next, so that none sends more than one copy.
  Chain,
  /// The origin sends it to each. That costs no more, if every host has a block to send.
  Star,
};

inline Route find_route(const Placement& placement, int origin, int member, BetweenHosts shape) {
  const int hosts = placement.hosts();
  const int home = placement.host_of(origin);
  const auto at = [&](int host, int position) {
    const std::vector<int>& members = placement.members_on(host % hosts);
    return members[position % members.size()];
  };
  // The members of a host take turns as the gate, by origin.
  const auto gate = [&](int host) { return at(host, placement.local_rank(origin)); };

  const int host = placement.host_of(member);
  const int position = placement.local_rank(member);
  Route route;
  if (member != gate(host)) {
    route.from = at(host, position + static_cast<int>(placement.members_on(host).size()) - 1);
  } else if (shape == BetweenHosts::Chain) {
    if (host != home) route.from = gate(host + hosts - 1);
    if ((host + 1) % hosts != home) route.to.push_back(gate(host + 1));
  } else if (host != home) {
    route.from = origin;
  } else {
    for (int distance = 1; distance < hosts; ++distance) route.to.push_back(gate(host + distance));
  }
  if (at(host, position + 1) != gate(host)) route.to.push_back(at(host, position + 1));
  return route;
}

}  // namespace dist_c10d
