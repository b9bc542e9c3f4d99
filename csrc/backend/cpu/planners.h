// The algorithms. plan.cpp chooses among them.
#pragma once

#include "backend/cpu/plan.h"

namespace dist_c10d {

/// The stretch of each block that one step moves: the head, or what follows it.
struct Piece {
  Piece(const Task& task, size_t number)
      : offset(number == 0 ? 0 : task.head + (number - 1) * task.piece),
        size(number == 0 ? task.head : task.piece) {}

  /// How many it takes to cover `bytes`.
  static size_t count(const Task& task, size_t bytes) {
    return 1 + round_up(bytes - std::min(bytes, task.head), task.piece) / task.piece;
  }

  Bytes of(const Block& block) const { return clip(block.bytes, offset, size); }

  size_t offset;
  size_t size;
};

// In these, all members take each step together.

/// Every member sends a piece of each block straight to its receiver.
void plan_direct(const Task& task, int origin, size_t number, Step& step);
/// For a tensor that several members want, or contribute to. Each member takes on a slice, and then
/// passes it to the others, so that none sends more than in a ring.
void plan_sliced(const Task& task, int origin, size_t number, Step& step);

// These are for several hosts, and move what comes after the head.

/// Takes the origin's block to the members that want it. Each passes a piece on as soon as it can.
void plan_relay(const Task& task, int origin, size_t number, Step& step);
/// Takes each piece of a reduction through the ranks in order. Each adds its own term, so the bits
/// are those of one host. Where ranks are dealt to hosts in runs, a piece leaves each host once.
void plan_chain(const Task& task, int origin, size_t number, Step& step);

}  // namespace dist_c10d
