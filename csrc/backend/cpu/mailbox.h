#pragma once

#include <atomic>
#include <list>
#include <vector>

#include "backend/backend.h"
#include "base/member.h"
#include "transport/transport.h"

namespace dist_c10d {

/// Matches tagged messages with receives. A peer's messages are read only while some receive might
/// want them; one that is in the way of another is set aside until it is asked for.
class Mailbox {
 public:
  Mailbox(Transport& transport, const Members& members, int rank);

  // As in `CpuBackend`.
  void post(Message& message, Messages& ended);
  void advance(Messages& ended) {
    if (pending_ != 0) advance_pending(ended);
  }
  void abandon(Messages& ended);
  void note_departure(int peer) { peers_[peer].has_left = true; }

 private:
  struct SetAside {
    int source = 0;
    Envelope envelope;
    std::vector<std::byte> payload;
  };
  struct Peer {
    Messages sends;
    /// How many of `receives_` name it.
    int awaiting = 0;
    // The message that is being read is for one of these.
    Message* filling = nullptr;
    std::optional<SetAside> setting_aside;
    /// Why no more can come from it, if none can.
    std::exception_ptr silence;
    std::atomic<bool> has_left = false;
  };

  void advance_pending(Messages& ended);
  void advance_sends(int peer, Messages& ended);
  void advance_receives(int peer, Messages& ended);
  /// Returns false if it has to wait.
  bool read_one(int peer, Messages& ended);
  void deliver(const SetAside& message, Message& receive, Messages& ended);
  void check_fit(const Envelope& envelope, int source, const Message& receive) const;
  void end(Message& message, std::exception_ptr error, Messages& ended);

  bool is_receiving(int peer) const { return !receives_.empty() || peers_[peer].filling; }
  int& awaiting(int source) {
    return source == kAnySource ? awaiting_anyone_ : peers_[source].awaiting;
  }
  template <class Wanted>
  Message* take_receive(Wanted wanted);
  std::exception_ptr silence_of(int source) const;

  Transport& transport_;
  const Members& members_;
  const int rank_;
  std::vector<Peer> peers_;
  /// Those that have no message yet, in the order posted.
  Messages receives_;
  int awaiting_anyone_ = 0;
  std::list<SetAside> set_aside_;
  int pending_ = 0;
};

}  // namespace dist_c10d
