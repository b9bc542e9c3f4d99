#pragma once

#include "backend/cpu/chain.h"
#include "backend/cpu/relay.h"
#include "backend/cpu/schedule.h"

namespace dist_c10d {

/// `Schedule`'s counterpart for a group that spans hosts. The opening step is `Schedule`'s own: it
/// checks that the members agree, and is all of a small call. The rest is pipelined.
class HostsSchedule {
 public:
  static constexpr bool kSwapsInPlace = false;

  HostsSchedule(HostsTransport& transport, const Members& members, int rank)
      : transport_(transport),
        opening_(transport, members, rank),
        relay_(transport, rank),
        chain_(transport, rank) {}

  void start(const Collective& call);
  bool advance();
  bool is_opening() const { return opening_.is_opening(); }
  bool root_needed_gradient() const { return opening_.root_needed_gradient(); }

 private:
  /// How much of each block goes with the opening step.
  size_t choose_head(const Collective& call) const;
  /// Whether this member has more to do than that.
  bool has_more() const;
  bool advance_pipeline();

  HostsTransport& transport_;
  Schedule opening_;
  Relay relay_;
  Chain chain_;

  const Collective* call_ = nullptr;
  size_t head_ = 0;
  bool is_piping_ = false;
};

}  // namespace dist_c10d
