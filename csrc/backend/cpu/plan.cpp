#include "backend/cpu/planners.h"

namespace dist_c10d {
namespace {

using enum Primitive;

// Up to here, a second exchange costs more than every member reading every other's whole tensor.
constexpr size_t kLargestUnslicedBytes = size_t{16} << 10;
// The same for all the others' tensors together, in shared memory, where an exchange is cheap.
constexpr size_t kMostReadUnsliced = size_t{32} << 10;
// Enough to keep a link busy while the news that a partial result has arrived crosses it.
constexpr size_t kChainWindow = 8;

bool gains_from_slices(const Collective& call, const Transport::Traits& transport) {
  const size_t others = call.sends.size() - 1;
  const size_t bytes = std::max(call.sends[call.root].size(), call.receives[call.root].size());
  const bool is_large = bytes > kLargestUnslicedBytes ||
                        (bytes * others > kMostReadUnsliced && !transport.pays_per_receiver);
  if (!is_large || others == 0 || transport.hosts) return false;
  switch (call.primitive) {
    // Two members send as much either way.
    case AllReduce: return others > 1 || bytes >= transport.halved_bytes;
    case Reduce: return others > 1;
    case Broadcast: return others > 1 && transport.pays_per_receiver;
    default: return false;
  }
}

/// Where each piece has its place in the caller's tensors, all are under way at once. No receive is
/// then missing, which in shared memory would hold up whatever is behind its bytes.
void plan_across_hosts(const Task& task, size_t longest, std::vector<Pipeline>& pipelines) {
  const Primitive primitive = task.call.primitive;
  const size_t pieces = Piece::count(task, longest);
  const auto add = [&](Pipeline::Planner planner, int origin) {
    pipelines.push_back({planner, pieces - 1, pieces, origin});
  };
  if (primitive == Gather || primitive == Scatter || primitive == AllToAll)
    return pipelines.push_back({plan_direct, pieces, pieces});
  pipelines.push_back({plan_direct, 1});
  if (primitive == Broadcast) return add(plan_relay, task.call.root);
  if (primitive == AllGather) {
    for (int distance = 0; distance < task.size(); ++distance)
      add(plan_relay, (task.rank + distance) % task.size());
    return;
  }
  const int last = task.size() - 1;
  if (task.rank != last) add(plan_relay, last);
  const size_t results = primitive == ReduceScatter ? task.size() : 1;
  pipelines.push_back({plan_chain, (pieces - 1) * results, kChainWindow});
}

}  // namespace

Task::Task(const Collective& call, int rank, const Transport::Traits& transport)
    : call(call), rank(rank), transport(transport), is_sliced(gains_from_slices(call, transport)) {
  const bool is_distinct = is_sliced || call.primitive == Scatter || call.primitive == AllToAll ||
                           call.primitive == ReduceScatter;
  head = is_distinct ? transport.opening.distinct : transport.opening.common;
  piece = is_distinct ? transport.later.distinct : transport.later.common;
  // The opening would carry every rank's term between hosts, where the chain carries one sum.
  if (transport.hosts && is_reduction(call.primitive) &&
      std::ranges::max(call.sends, {}, &Block::size).size() > head) {
    head = 0;
  }
}

void plan_opening(const Task& task, Step& step) {
  task.is_sliced ? plan_sliced(task, 0, 0, step) : plan_direct(task, 0, 0, step);
}

void plan_pipelines(const Task& task, size_t longest, std::vector<Pipeline>& pipelines) {
  pipelines.clear();
  if (task.transport.hosts) return plan_across_hosts(task, longest, pipelines);
  if (!task.is_sliced) return pipelines.push_back({plan_direct, Piece::count(task, longest)});
  const size_t slice = round_up(longest, task.size()) / task.size();
  pipelines.push_back({plan_sliced, Piece::count(task, slice)});
}

}  // namespace dist_c10d
