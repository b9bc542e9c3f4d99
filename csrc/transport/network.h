// What a library that reaches other hosts must offer. network/ makes transports of it.
#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "transport/transport.h"

namespace dist_c10d {

/// Keeps apart what passes between two members for different purposes.
enum class Lane : uint8_t {
  Opening,
  Step,
  /// Part of a large collective's block.
  Block,
  /// Part of a large reduction, over the ranks so far.
  Partial,
  // The two halves of a message.
  Envelope,
  Payload,
};

inline constexpr int kAnyone = -1;

/// A send or a receive. They match by member, lane and origin, in the order posted. A receive's
/// buffer may be larger than what is sent, but never smaller.
struct Transfer {
  struct Label {
    int peer = 0;
    Lane lane{};
    /// The member whose block it is.
    int origin = 0;

    int tag() const { return origin << 8 | static_cast<int>(lane); }
  };

  /// `data` is not empty.
  Transfer& sending(Label to, ConstBytes data) {
    receiving(to, {const_cast<std::byte*>(data.data()), data.size()}).is_send = true;
    return *this;
  }
  /// When one from `kAnyone` ends, its label says who it was.
  Transfer& receiving(Label from, Bytes buffer) {
    label = from;
    bytes = buffer;
    is_send = false;
    symptom.clear();
    has_ended.store(false, std::memory_order_relaxed);
    return *this;
  }

  /// Whoever carries it calls this, and then touches neither it nor its bytes.
  void end(std::string_view failure = {}) {
    symptom = failure;
    has_ended.store(true, std::memory_order_release);
  }
  /// Whether it has ended. Throws `Disconnected` if it has ended badly.
  bool test() const {
    if (!has_ended.load(std::memory_order_acquire)) return false;
    if (!symptom.empty()) throw Disconnected(label.peer, symptom);
    return true;
  }

  Label label;
  Bytes bytes;
  bool is_send = false;
  std::string symptom;
  std::atomic<bool> has_ended = true;
  Transfer* next = nullptr;
};

/// Carries transfers between any two members. It may end them on a thread of its own, and then
/// rings the doorbell. What shares its name with a method of `Transport` means the same.
class Network {
 public:
  explicit Network(std::shared_ptr<Doorbell> doorbell) : doorbell_(std::move(doorbell)) {}
  virtual ~Network() = default;

  /// A send of a `Partial` or a `Payload` ends only once its receive has been posted. Except for
  /// messages, a transfer may be slow to end until the earlier ones of its lane and direction have.
  virtual void post(Transfer& transfer) = 0;
  /// Whether `progress` does the work, so that it is worth calling again and again.
  virtual bool is_polled() const { return false; }
  /// Returns whether anything has moved.
  virtual bool progress() { return false; }

  Doorbell& doorbell() const { return *doorbell_; }
  /// A thread is about to sleep on it. Any thread may call this.
  virtual void before_sleep() {}
  /// Ends all transfers, and later ones as they are posted.
  virtual void abandon() = 0;
  virtual void disconnect() = 0;
  virtual void close() = 0;

 private:
  std::shared_ptr<Doorbell> doorbell_;
};

}  // namespace dist_c10d
