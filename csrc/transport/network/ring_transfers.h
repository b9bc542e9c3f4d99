#pragma once

#include <vector>

#include "base/intrusive_queue.h"
#include "transport/transport.h"

namespace dist_c10d {

/// Carries transfers between the members of one host, as the messages of a transport that joins
/// only them. What comes before its receive has been posted holds up what is behind it.
class RingTransfers {
 public:
  /// `members` are their group ranks, by their ranks in `rings`.
  RingTransfers(std::shared_ptr<Transport> rings, const std::vector<int>& members)
      : rings_(std::move(rings)), members_(members), queues_(members.size()) {}

  void post(int local_rank, Transfer& transfer) {
    (transfer.is_send ? queues_[local_rank].sends : queues_[local_rank].receives).push(transfer);
  }

  /// Returns whether anything has moved. Throws `Disconnected`.
  bool progress() {
    const uint64_t before = rings_->moves();
    try {
      for (int peer = 0; peer < std::ssize(queues_); ++peer) {
        advance_sends(peer, queues_[peer]);
        advance_receives(peer, queues_[peer]);
      }
    } catch (const Disconnected& lost) {
      throw Disconnected(members_[lost.peer], lost.what());
    }
    return rings_->moves() != before;
  }

 private:
  struct Queues {
    IntrusiveQueue<Transfer> sends;
    IntrusiveQueue<Transfer> receives;
    Transfer* filling = nullptr;
  };

  void advance_sends(int peer, Queues& with) {
    for (; !with.sends.empty(); with.sends.pop().end()) {
      const Transfer& next = with.sends.front();
      const Envelope envelope{.tag = next.label.tag(), .size = next.bytes.size()};
      if (!rings_->send(peer, envelope, next.bytes, /*is_receiving=*/false)) return;
    }
  }

  void advance_receives(int peer, Queues& with) {
    while ((with.filling || match(peer, with)) && rings_->receive(peer, with.filling->bytes)) {
      std::exchange(with.filling, nullptr)->end();
    }
  }

  bool match(int peer, Queues& with) {
    const Envelope* envelope = with.receives.empty() ? nullptr : rings_->peek(peer);
    if (envelope == nullptr) return false;
    with.filling = with.receives.take(
        [&](const Transfer& receive) { return receive.label.tag() == envelope->tag; });
    if (with.filling) with.filling->bytes = with.filling->bytes.first(envelope->size);
    return with.filling != nullptr;
  }

  const std::shared_ptr<Transport> rings_;
  const std::vector<int> members_;
  std::vector<Queues> queues_;
};

}  // namespace dist_c10d
