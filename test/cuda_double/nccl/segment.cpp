#include "nccl/segment.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <string>

namespace cuda_double {
namespace {

/// What a unique id holds.
struct Origin {
  static Origin of(const ncclUniqueId& id) {
    Origin origin{};
    std::memcpy(&origin, id.internal, sizeof(origin));
    return origin;
  }

  pid_t pid;
  int descriptor;
};

size_t bytes_for(size_t members) { return sizeof(Segment) + 3 * members * members * sizeof(Pipe); }

}  // namespace

void Pipe::send(std::span<const std::byte> step) {
  Slot& slot = slots[sent % slots.size()];
  slot.size = step.size();
  std::ranges::copy(step, slot.bytes.begin());
  ++sent;
}

void Pipe::receive(std::span<std::byte> step) {
  std::copy_n(slots[received % slots.size()].bytes.begin(), step.size(), step.begin());
  ++received;
}

void Segment::Member::ring() {
  ++doorbell;
  syscall(SYS_futex, &doorbell, FUTEX_WAKE, INT32_MAX);
}

void Segment::Member::sleep(uint32_t rings_seen) {
  const timespec longest{.tv_nsec = 10'000'000};
  syscall(SYS_futex, &doorbell, FUTEX_WAIT, rings_seen, &longest);
}

bool Segment::Member::has_gone() const { return has_left || kill(pid, 0) != 0; }

ncclUniqueId Segment::create() {
  const Origin origin{getpid(), memfd_create("nccl_double", MFD_CLOEXEC)};
  if (ftruncate(origin.descriptor, bytes_for(kMostMembers)) != 0) throw ncclSystemError;
  ncclUniqueId id{};
  std::memcpy(id.internal, &origin, sizeof(origin));
  return id;
}

std::shared_ptr<Segment> Segment::map(const ncclUniqueId& id, int size) {
  const auto [pid, descriptor] = Origin::of(id);
  const std::string path = "/proc/" + std::to_string(pid) + "/fd/" + std::to_string(descriptor);
  const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (file < 0) throw ncclRemoteError;
  void* address = mmap(nullptr, bytes_for(size), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  if (address == MAP_FAILED) throw ncclSystemError;
  auto* const segment = static_cast<Segment*>(address);
  segment->size = size;
  return {segment, [size](Segment* mapped) { munmap(mapped, bytes_for(size)); }};
}

void Segment::forget(const ncclUniqueId& id) {
  if (const auto [pid, descriptor] = Origin::of(id); pid == getpid()) close(descriptor);
}

Pipe& Segment::pipe(Traffic traffic, int from, int to) {
  return reinterpret_cast<Pipe*>(this + 1)[(static_cast<int>(traffic) * size + from) * size + to];
}

}  // namespace cuda_double
