#pragma once

#include <atomic>
#include <map>
#include <vector>

#include "backend/cpu/outbox.h"
#include "backend/cpu/posted_receives.h"
#include "base/member.h"

namespace dist_c10d {

/// Matches tagged messages with receives. A peer's messages are read only while some call might
/// want them; one that is in the way of another is set aside until it is asked for. A peer that has
/// too much set aside is throttled.
class Mailbox {
 public:
  Mailbox(Transport& transport, const Members& members, int rank);

  // As in `CpuBackend`.
  void post(Message& message, Messages& ended);
  void advance(Messages& ended) {
    if (pending_ != 0) advance_pending(ended);
  }
  Attempt try_move(const Message& message);
  void abandon(Messages& ended);
  void note_departure(int peer) { peers_[peer].has_left = true; }

 private:
  /// Whatever is read for no receive: an early message, an offer or a notice.
  struct Arrival {
    Envelope envelope;
    std::vector<std::byte> payload;
    /// Its place among all that have been set aside.
    uint64_t order = 0;
    uint32_t offer = 0;
  };
  struct Peer {
    Outbox outbox;
    /// How many of `receives_` name it.
    int awaiting = 0;
    // What is being read is for one of these.
    Message* filling = nullptr;
    std::optional<Arrival> arriving;

    /// By tag.
    std::multimap<int64_t, Arrival> set_aside;
    size_t bytes_set_aside = 0;
    bool is_throttled = false;
    uint32_t offers = 0;
    /// The receives that wait for an offer's payload, by its number.
    std::map<uint32_t, Message*> accepted;

    // What has been sent to it since this member looked for a throttle, and since none could have
    // been hidden behind messages that nobody was reading.
    size_t sent_since_look = 0;
    size_t sent_unheard = 0;

    /// Why no more can come from it, if none can.
    std::exception_ptr silence;
    std::atomic<bool> has_left = false;
  };

  void advance_pending(Messages& ended);
  void advance_sends(int peer, Messages& ended);
  /// Reads the notices that come first, and messages too while the peer `is_awaited`.
  void advance_receives(int peer, Messages& ended);
  bool is_awaited(const Peer& from) const;
  // These return false if they have to wait.
  bool read_one(int peer, Messages& ended);
  bool open_next(int peer);

  void on_arrival(int peer, Arrival arrival, Messages& ended);
  /// Gives the receive the oldest message that it accepts, if any has been set aside.
  bool match_early(Message& receive, Messages& ended);
  void deliver(int source, const Arrival& arrival, Message& receive, Messages& ended);
  /// Tells the receive what it is getting. Throws `Mismatch` unless that fits.
  void address(Message& receive, int source, const Envelope& envelope) const;
  void on_silence(int peer, Messages& ended);
  void end(Message& message, std::exception_ptr error, Messages& ended);

  int& awaiting(int source) {
    return source == kAnyPeer ? awaiting_anyone_ : peers_[source].awaiting;
  }
  Message* take_receive(int source, int64_t tag);
  std::exception_ptr silence_of(int source) const;

  Transport& transport_;
  const Members& members_;
  const int rank_;
  std::vector<Peer> peers_;
  PostedReceives receives_;
  int awaiting_anyone_ = 0;
  uint64_t arrivals_ = 0;
  int pending_ = 0;
};

}  // namespace dist_c10d
