#pragma once

#include <deque>
#include <mutex>
#include <vector>

#include "backend/backend.h"
#include "base/member.h"
#include "base/sequencer.h"
#include "transport/transport.h"

namespace dist_c10d {

/// Tagged messages over a transport's streams. A stream is read only while some receive might want
/// what is in it; a message that is in the way of another is put aside until it is asked for.
class Mailbox {
 public:
  Mailbox(Transport& transport, const Members& members, int rank);

  // As in `Backend`.
  void post(const Message& message, MessageCallback done);
  std::optional<int> try_transfer(const Message& message);
  void finish_sending();

  /// The transport must have been interrupted.
  void wait_until_idle();

 private:
  /// Goes before each payload, so that a receiver never asks for the wrong number of bytes.
  struct Envelope {
    int64_t tag = 0;
    int64_t dtype = 0;
    uint64_t size = 0;
  };
  struct Receive {
    Message message;
    MessageCallback done;
  };
  struct SetAside {
    int source = 0;
    Envelope envelope;
    std::vector<std::byte> payload;
  };
  struct Stream {
    Sequencer sends;
    bool is_being_read = false;
    std::exception_ptr ended;
  };
  using Lock = std::unique_lock<std::mutex>;

  void write(const Message& message);
  void post_receive(Receive receive);
  /// Reads while `wanted()`, which is called under the lock. The caller has set `is_being_read`.
  template <class Wanted>
  void read_stream(Lock& lock, int source, Wanted wanted);
  void read_one(Lock& lock, int source);
  void deliver(const SetAside& message, const Receive& receive) const;
  void check_fit(const Envelope& envelope, int source, const Message& buffer) const;

  // These expect the lock to be held.
  bool is_awaited(int source) const;
  void start_reading(int source);
  std::optional<Receive> take_receive(int source, int64_t tag);
  std::deque<SetAside>::iterator find_set_aside(const Message& message);
  /// Why no message can come from `source` any more, if none can.
  std::exception_ptr hopelessness(int source) const;

  Transport& transport_;
  const Members& members_;
  const int rank_;
  std::mutex mutex_;
  std::vector<Stream> streams_;
  std::vector<Receive> posted_;
  std::deque<SetAside> set_aside_;
};

}  // namespace dist_c10d
