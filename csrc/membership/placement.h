#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

namespace dist_c10d {

/// Which members share a host. Hosts are numbered in the order of their leaders, and a host's
/// leader is its lowest rank.
class Placement {
 public:
  /// `host_ids` is by group rank, and equal for the members of one host.
  explicit Placement(std::span<const uint64_t> host_ids) {
    std::map<uint64_t, int> numbers;
    for (const uint64_t id : host_ids) {
      const auto [entry, is_new] = numbers.try_emplace(id, hosts());
      if (is_new) members_.emplace_back();
      std::vector<int>& members = members_[entry->second];
      members.push_back(size());
      seats_.push_back({entry->second, static_cast<int>(members.size()) - 1});
    }
  }

  int size() const { return static_cast<int>(seats_.size()); }
  int hosts() const { return static_cast<int>(members_.size()); }
  /// In rank order.
  const std::vector<int>& members_on(int host) const { return members_[host]; }
  int host_of(int member) const { return seats_[member].host; }
  /// Its position among those of its host.
  int local_rank(int member) const { return seats_[member].local_rank; }

 private:
  struct Seat {
    int host;
    int local_rank;
  };

  std::vector<std::vector<int>> members_;
  std::vector<Seat> seats_;
};

}  // namespace dist_c10d
