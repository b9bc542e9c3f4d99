#pragma once

#include <array>
#include <vector>

#include "backend/cpu/relay.h"

namespace dist_c10d {

/// Reduces large blocks across hosts. Each piece goes through the ranks in order, and each adds its
/// own term to the partial result, so the bits are those of one host. Where ranks are dealt to
/// hosts in runs, a piece leaves each host once. The last rank sends the results to the others'
/// `Relay`s.
class Chain {
 public:
  Chain(HostsTransport& transport, int rank);

  void start(const Collective& call);
  /// True once this member's part is done.
  bool advance();

 private:
  struct Piece {
    /// The member that wants the result. In an all-reduce, the last.
    int owner = 0;
    size_t offset = 0;
    ConstBytes term;
  };
  /// Holds one piece's partial result, from when it is asked for until it has been passed on.
  struct Slot {
    std::vector<std::byte> partial;
    Transfer receive;
    std::array<Transfer, 2> sends;
  };
  /// Enough to keep a link busy while the news of a free slot crosses it.
  static constexpr size_t kSlots = 8;

  Slot& slot(size_t piece) { return slots_[piece % kSlots]; }
  Bytes partial(size_t piece);
  void ask_for(size_t piece);
  void add_to(size_t piece);
  void deliver(size_t piece);

  HostsTransport& transport_;
  const int rank_;
  const int last_;
  /// That of an all-reduce's result.
  const Route route_;

  const Collective* call_ = nullptr;
  std::vector<Piece> pieces_;
  std::array<Slot, kSlots> slots_;
  // How many pieces have got how far.
  size_t asked_ = 0;
  size_t added_ = 0;
  size_t passed_ = 0;
};

}  // namespace dist_c10d
