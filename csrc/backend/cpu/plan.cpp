#include "backend/cpu/planners.h"

namespace dist_c10d {
namespace {

using enum Primitive;

// Up to here, a second exchange costs more than every member reading every other's whole tensor.
constexpr size_t kLargestUnslicedBytes = size_t{16} << 10;
// Enough to keep a link busy while the news that a partial result has arrived crosses it.
constexpr size_t kChainWindow = 8;

size_t choose_head(const Collective& call, const Transport::Traits& transport) {
  if (!transport.hosts) [[likely]]
    return transport.opening_bytes;
  const bool is_distinct =
      call.primitive == Scatter || call.primitive == AllToAll || call.primitive == ReduceScatter;
  const size_t head = is_distinct ? transport.distinct_opening_bytes : transport.opening_bytes;
  // The opening would carry every rank's term between hosts, where the chain carries one sum.
  const size_t longest = std::ranges::max(call.sends, {}, &Block::size).size();
  return is_reduction(call.primitive) && longest > head ? 0 : head;
}

bool gains_from_slices(const Role& role) {
  const Collective& call = role.call;
  const size_t bytes = std::max(call.sends[call.root].size(), call.receives[call.root].size());
  if (bytes <= kLargestUnslicedBytes || role.size() == 1 || role.transport.hosts) return false;
  switch (call.primitive) {
    // Two members send as much either way.
    case AllReduce: return role.size() > 2 || bytes >= role.transport.halved_bytes;
    case Reduce: return role.size() > 2;
    case Broadcast: return role.size() > 2 && role.transport.pays_per_receiver;
    default: return false;
  }
}

/// Where each piece has its place in the caller's tensors, all are under way at once. No receive is
/// then missing, which in shared memory would hold up whatever is behind its bytes.
void plan_across_hosts(const Role& role, size_t longest, std::vector<Pipeline>& pipelines) {
  const Primitive primitive = role.call.primitive;
  const size_t pieces = Piece::count(role, longest);
  const auto add = [&](Pipeline::Planner planner, int origin) {
    pipelines.push_back({planner, pieces - 1, pieces, origin});
  };
  if (primitive == Gather || primitive == Scatter || primitive == AllToAll)
    return pipelines.push_back({plan_direct, pieces, pieces});
  pipelines.push_back({plan_direct, 1});
  if (primitive == Broadcast) return add(plan_relay, role.call.root);
  if (primitive == AllGather) {
    for (int distance = 0; distance < role.size(); ++distance)
      add(plan_relay, (role.rank + distance) % role.size());
    return;
  }
  const int last = role.size() - 1;
  if (role.rank != last) add(primitive == AllReduce ? plan_relay : plan_results, last);
  const size_t results = primitive == ReduceScatter ? role.size() : 1;
  pipelines.push_back({plan_chain, (pieces - 1) * results, kChainWindow});
}

}  // namespace

Role::Role(const Collective& call, int rank, const Transport::Traits& transport)
    : call(call), rank(rank), transport(transport), head(choose_head(call, transport)) {}

void plan_opening(const Role& role, Step& step) {
  gains_from_slices(role) ? plan_sliced(role, 0, 0, step) : plan_direct(role, 0, 0, step);
}

void plan_pipelines(const Role& role, size_t longest, std::vector<Pipeline>& pipelines) {
  pipelines.clear();
  if (role.transport.hosts) return plan_across_hosts(role, longest, pipelines);
  if (!gains_from_slices(role))
    return pipelines.push_back({plan_direct, Piece::count(role, longest)});
  const size_t slice = round_up(longest, role.size()) / role.size();
  pipelines.push_back({plan_sliced, Piece::count(role, slice)});
}

}  // namespace dist_c10d
