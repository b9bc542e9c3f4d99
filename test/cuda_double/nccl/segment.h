// The memory that a communicator's members map, with pipes between each two.
#pragma once

#include <nccl.h>
#include <sys/types.h>

#include <array>
#include <atomic>
#include <memory>
#include <span>

namespace cuda_double {

/// Each kind keeps its own order.
enum class Traffic : uint8_t { Collectives, Messages, Bootstrap };

/// As in NCCL, bytes move in steps through a ring of slots, and the ends count only steps. So a
/// send that fits is finished before its receive has begun, and nothing tells a call from another.
struct Pipe {
  static constexpr size_t kSlotBytes = 16 << 10;

  bool can_send() const { return sent - received < slots.size(); }
  bool can_receive() const { return received < sent; }
  size_t next_size() const { return slots[received % slots.size()].size; }
  void send(std::span<const std::byte> step);
  /// Takes what lies in the slot, however much was sent.
  void receive(std::span<std::byte> step);

  struct Slot {
    size_t size;
    std::array<std::byte, kSlotBytes> bytes;
  };

  std::atomic<bool> has_sender, has_receiver;
  std::atomic<size_t> sent, received;
  std::array<Slot, 8> slots;
};

struct Segment {
  static constexpr int kMostMembers = 64;

  struct Member {
    void ring();
    /// Wakes after a while regardless, since a death rings no bell.
    void sleep(uint32_t rings_seen);
    bool has_gone() const;

    pid_t pid;
    int gpu;
    size_t host;
    std::atomic<bool> has_left;
    std::atomic<uint32_t> doorbell;
  };

  static ncclUniqueId create();
  static std::shared_ptr<Segment> map(const ncclUniqueId& id, int size);
  /// Once every member has mapped it.
  static void forget(const ncclUniqueId& id);

  Pipe& pipe(Traffic traffic, int from, int to);

  std::atomic<int> size;
  std::atomic<int> joined;
  std::array<Member, kMostMembers> members;
  // The pipes follow.
};

}  // namespace cuda_double
