#pragma once

#include "membership/placement.h"
#include "membership/roster.h"
#include "transport/polling.h"

namespace dist_c10d {

/// One member's host, among those of its group.
struct Host {
  Host(const Roster& roster, int rank)
      : placement(roster.host_ids()), number(placement.host_of(rank)) {
    Roster here;
    for (const int member : members()) here.entries.push_back(roster.entries[member]);
    // With a core to itself, a thread that yields uses as much of the quota as one that spins.
    if (!here.exceeds_a_quota()) polling = here.is_crowded() ? Polling::Yield : Polling::Spin;
  }

  const std::vector<int>& members() const { return placement.members_on(number); }

  Placement placement;
  int number;
  /// What its cores can afford.
  Polling polling = Polling::None;
};

}  // namespace dist_c10d
