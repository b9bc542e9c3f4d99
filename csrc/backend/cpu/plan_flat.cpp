#include "backend/cpu/planners.h"

namespace dist_c10d {
namespace {

/// Gives the exchange a parcel for each member. `outgoing` and `incoming` take a rank. What is to
/// be reduced stays where the transport has it.
void fill(Exchange& exchange, const Task& task, bool reduces, auto outgoing, auto incoming) {
  exchange.parcels.resize(task.size());
  for (int peer = 0; Parcel& parcel : exchange.parcels) {
    const ConstBytes from = outgoing(peer);
    const Bytes to = incoming(peer);
    parcel = {peer++, from, to.size(), reduces ? nullptr : to.data(), /*incoming=*/from.data()};
  }
}

}  // namespace

void plan_direct(const Task& task, int /*origin*/, size_t number, Step& step) {
  const Collective& call = task.call;
  const Piece piece(task, number);
  const bool reduces = is_reduction(call.primitive);
  fill(
      step.first, task, reduces, [&](int peer) { return piece.of(call.sends[peer]); },
      [&](int peer) { return piece.of(call.receives[peer]); });
  step.arithmetic = reduces ? Step::Arithmetic::Reduce : Step::Arithmetic::None;
  step.result = piece.of(call.receives[task.rank]);
  step.second.parcels.clear();
}

[[gnu::noinline]] void plan_sliced(const Task& task, int /*origin*/, size_t number, Step& step) {
  const Collective& call = task.call;
  const Bytes input = call.sends[call.root].bytes;
  const Bytes output = call.receives[call.root].bytes;
  const Piece piece(task, number);
  const size_t offset = piece.offset * task.size();
  const size_t rest = std::max(input.size(), output.size()) - offset;
  const size_t width = std::min(piece.size, round_up(rest, task.size() * kCacheLine) / task.size());
  const auto slice = [&](Bytes whole, int member) {
    return clip(whole, offset + member * width, width);
  };
  const Bytes own =
      output.empty() ? step.scratch(slice(input, task.rank).size()) : slice(output, task.rank);

  const bool reduces = is_reduction(call.primitive);
  fill(
      step.first, task, reduces, [&](int peer) { return slice(input, peer); },
      [&](int peer) { return reduces || peer == call.root ? own : Bytes(); });
  step.arithmetic = reduces ? Step::Arithmetic::Reduce : Step::Arithmetic::None;
  step.result = own;
  // The root of a broadcast gets no slice back, so it copies them all itself.
  if (!reduces && task.rank == call.root) {
    const ConstBytes all = clip(input, offset, task.size() * width);
    step.first.parcels[call.root] = {call.root, all, all.size(), slice(output, 0).data(),
                                     all.data()};
  }

  const auto wants = [&](int member) {
    if (call.primitive == Primitive::AllReduce) return true;
    return (call.primitive == Primitive::Reduce) == (member == call.root);
  };
  fill(
      step.second, task, /*reduces=*/false, [&](int peer) { return wants(peer) ? own : Bytes(); },
      [&](int peer) { return wants(task.rank) ? slice(output, peer) : Bytes(); });
}

}  // namespace dist_c10d
