#include "membership/topology.h"

#include <algorithm>
#include <utility>

namespace dist_c10d {
namespace {

Placement rows_of(std::span<const uint64_t> host_ids) {
  const bool is_small = host_ids.size() <= Topology::kMostFullyLinked;
  return is_small ? Placement(std::vector<uint64_t>(host_ids.size())) : Placement(host_ids);
}

std::vector<int> without(int member, std::vector<int> members) {
  std::erase(members, member);
  return members;
}

}  // namespace

Topology::Topology(std::span<const uint64_t> host_ids) : rows_(rows_of(host_ids)) {
  for (int widest = 0, row = 0; row < rows_.hosts(); ++row) {
    const int width = static_cast<int>(rows_.members_on(row).size());
    second_widest_ = std::max(second_widest_, std::min(width, widest));
    widest = std::max(width, widest);
  }
}

// If a whole host dies, each of its members must be missed by someone on another.
bool Topology::is_witness(int witness, int member) const {
  return rows_.local_rank(member) >= second_widest_ &&
         witness == rows_.members_on((rows_.host_of(member) + 1) % rows_.hosts()).front();
}

bool Topology::are_neighbours(int one, int other) const {
  return one != other && (rows_.host_of(one) == rows_.host_of(other) ||
                          rows_.local_rank(one) == rows_.local_rank(other) ||
                          is_witness(one, other) || is_witness(other, one));
}

std::vector<int> Topology::neighbours(int member) const {
  std::vector<int> found;
  for (int other = 0; other < rows_.size(); ++other) {
    if (are_neighbours(member, other)) found.push_back(other);
  }
  return found;
}

int Topology::next_hop(int from, int to) const {
  if (from == to || are_neighbours(from, to)) return to;
  // The host of the one with the higher local rank is sure to have the lower one too.
  if (rows_.local_rank(from) > rows_.local_rank(to)) std::swap(from, to);
  return rows_.members_on(rows_.host_of(to))[rows_.local_rank(from)];
}

std::vector<Topology::Round> Topology::exchange(int member) const {
  const std::vector<int>& row = rows_.members_on(rows_.host_of(member));
  const Round within_host{without(member, row), without(member, row)};
  if (!has_relays()) return {within_host};
  if (member != row.front()) return {within_host, {}, {.hears = {row.front()}}};
  std::vector<int> leaders;
  for (int host = 0; host < rows_.hosts(); ++host) {
    if (host != rows_.host_of(member)) leaders.push_back(rows_.members_on(host).front());
  }
  return {within_host, {leaders, leaders}, {.tells = within_host.tells}};
}

}  // namespace dist_c10d
