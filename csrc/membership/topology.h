#pragma once

#include "membership/placement.h"

namespace dist_c10d {

/// Which members of a group are neighbours, and so have a link. In a small group, all are. A larger
/// one is a grid: a member's neighbours are those on its host, and those that have its local rank
/// on other hosts. Any two then have a neighbour in common, which relays between them.
class Topology {
 public:
  static constexpr int kMostFullyLinked = 16;

  /// In a round of an exchange, a member tells some neighbours all that it has, and hears others.
  struct Round {
    std::vector<int> tells;
    std::vector<int> hears;
  };

  /// `host_ids` is by group rank, and equal for the members of one host.
  explicit Topology(std::span<const uint64_t> host_ids);

  bool has_relays() const { return rows_.hosts() > 1; }
  bool are_neighbours(int one, int other) const;
  /// In rank order.
  std::vector<int> neighbours(int member) const;
  /// `to` itself or its relay, which is the same in both directions.
  int next_hop(int from, int to) const;
  /// After these, every member has what each brought.
  std::vector<Round> exchange(int member) const;

 private:
  bool is_witness(int witness, int member) const;

  Placement rows_;
  /// A member with this local rank or a higher one is alone in its column.
  int second_widest_ = 0;
};

}  // namespace dist_c10d
