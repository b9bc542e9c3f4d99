// One send or one receive, as a network library knows them.
#pragma once

#include <atomic>
#include <stdexcept>
#include <string>

#include "base/bytes.h"
#include "base/limits.h"

namespace dist_c10d {

/// A connection ended. The group's watch finds out why.
struct Disconnected : std::runtime_error {
  Disconnected(int peer, const std::string& symptom) : std::runtime_error(symptom), peer(peer) {}
  int peer;
};

/// Keeps apart what passes between two members for different purposes.
enum class Lane : uint8_t {
  Opening,
  /// Part of a large collective's block.
  Block,
  /// Part of a large reduction, over the ranks so far.
  Partial,
  // The two halves of a message.
  Envelope,
  Payload,
};

/// The symptom of a transfer that was given up.
inline constexpr std::string_view kInterrupted = "interrupted";

/// Sends and receives match by member, lane and origin, in the order posted. A receive's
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
  /// When one from `kAnyPeer` ends, its label says who it was.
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

}  // namespace dist_c10d
