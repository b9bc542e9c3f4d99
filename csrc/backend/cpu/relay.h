#pragma once

#include <deque>
#include <vector>

#include "backend/backend.h"
#include "backend/cpu/routes.h"
#include "transport/network/hosts_transport.h"

namespace dist_c10d {

/// Large blocks move in pieces, so that all the links on their way are busy at once.
inline constexpr size_t kPieceBytes = size_t{128} << 10;

/// Moves a collective's blocks across hosts, and passes each piece on as soon as it has come. For
/// a reduction, those are the results, which the last rank's `Chain` sends.
class Relay {
 public:
  Relay(HostsTransport& transport, int rank) : transport_(transport), rank_(rank) {}

  /// Leaves out each block's first `offset` bytes.
  void start(const Collective& call, size_t offset);
  /// True once this member's part is done.
  bool advance();

 private:
  /// One block's passage through this member.
  struct Leg {
    int origin = 0;
    Route route;
    Bytes bytes;
    std::deque<Transfer> receives;
  };

  void plan(const Collective& call);
  void pass_on(const Leg& leg, ConstBytes piece);

  HostsTransport& transport_;
  const int rank_;
  std::deque<Leg> legs_;
  std::deque<Transfer> sends_;
};

}  // namespace dist_c10d
