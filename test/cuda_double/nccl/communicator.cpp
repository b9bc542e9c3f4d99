#include "nccl/communicator.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>
#include <set>
#include <string>
#include <utility>

namespace cuda_double {

/// As in NCCL, a send that fits is finished before its receive has begun.
struct Pipe {
  /// Returns how many bytes fitted, or were there.
  size_t move(bool is_send, std::span<std::byte> bytes) {
    std::atomic<size_t>& position = is_send ? written : read;
    const size_t available = is_send ? buffer.size() - (written - read) : written - read;
    const size_t offset = position % buffer.size();
    const size_t count = std::min({bytes.size(), available, buffer.size() - offset});
    is_send ? std::memcpy(&buffer[offset], bytes.data(), count)
            : std::memcpy(bytes.data(), &buffer[offset], count);
    position += count;
    return count;
  }

  std::atomic<bool> has_sender, has_receiver;
  std::atomic<size_t> written, read;
  std::array<std::byte, 128 << 10> buffer;
};

struct Segment {
  static constexpr int kMostMembers = 8;

  struct Member {
    void ring() {
      ++doorbell;
      syscall(SYS_futex, &doorbell, FUTEX_WAKE, INT32_MAX);
    }
    /// Wakes after a while regardless, since a death rings no bell.
    void sleep(uint32_t rings_seen) {
      const timespec longest{.tv_nsec = 10'000'000};
      syscall(SYS_futex, &doorbell, FUTEX_WAIT, rings_seen, &longest);
    }

    pid_t pid;
    int device;
    size_t host;
    std::atomic<bool> has_left;
    std::atomic<uint32_t> doorbell;
  };

  Pipe& pipe(Traffic traffic, int rank, const Transfer& transfer) {
    auto& of_kind = pipes[static_cast<int>(traffic)];
    return transfer.is_send ? of_kind[rank][transfer.peer] : of_kind[transfer.peer][rank];
  }

  std::atomic<int> joined;
  std::array<Member, kMostMembers> members;
  Pipe pipes[3][kMostMembers][kMostMembers];
};

namespace {

/// What a unique id holds.
struct Origin {
  pid_t pid;
  int descriptor;
};

void nap() { usleep(500); }

std::shared_ptr<Segment> map_segment(const Origin& origin) {
  const std::string path =
      "/proc/" + std::to_string(origin.pid) + "/fd/" + std::to_string(origin.descriptor);
  const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (file < 0) throw ncclRemoteError;
  void* address = mmap(nullptr, sizeof(Segment), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  if (address == MAP_FAILED) throw ncclSystemError;
  return {static_cast<Segment*>(address), [](Segment* mapped) { munmap(mapped, sizeof(Segment)); }};
}

/// A transfer on its way: first its label, then its bytes.
class Progress {
 public:
  explicit Progress(const Transfer& transfer)
      : transfer(transfer),
        expected_(transfer.label * 31 + transfer.bytes.size()),
        label_(expected_),
        left_(transfer.bytes) {}

  bool is_done() const { return is_matched() && left_.empty(); }

  bool advance(Pipe& pipe) {
    const auto label = std::as_writable_bytes(std::span(&label_, 1)).subspan(label_moved_);
    size_t moved = pipe.move(transfer.is_send, label);
    label_moved_ += moved;
    if (is_matched() && !left_.empty()) {
      const size_t count = pipe.move(transfer.is_send, left_);
      left_ = left_.subspan(count);
      moved += count;
    }
    return moved != 0;
  }

  const Transfer& transfer;

 private:
  bool is_matched() const { return label_moved_ == sizeof(label_) && label_ == expected_; }

  uint64_t expected_;
  uint64_t label_;
  size_t label_moved_ = 0;
  std::span<std::byte> left_;
};

}  // namespace

ncclUniqueId new_unique_id() {
  const Origin origin{getpid(), memfd_create("nccl_double", MFD_CLOEXEC)};
  if (ftruncate(origin.descriptor, sizeof(Segment)) != 0) throw ncclSystemError;
  ncclUniqueId id{};
  std::memcpy(id.internal, &origin, sizeof(origin));
  return id;
}

ncclResult_t nccl_api(const std::function<void()>& body) {
  try {
    body();
    return ncclSuccess;
  } catch (const ncclResult_t result) {
    return result;
  } catch (const cudaError_t) {
    return ncclUnhandledCudaError;
  }
}

}  // namespace cuda_double

using namespace cuda_double;

ncclComm::ncclComm(const ncclUniqueId& id, int rank, int size) : rank(rank), size(size) {
  if (rank < 0 || rank >= size || size > Segment::kMostMembers) throw ncclInvalidArgument;
  Origin origin{};
  std::memcpy(&origin, id.internal, sizeof(origin));
  segment_ = map_segment(origin);
  Segment::Member& self = segment_->members[rank];
  self.pid = getpid();
  self.device = current_device();
  const char* host = std::getenv("NCCL_HOSTID");
  self.host = std::hash<std::string>()(host ? host : "");

  for (++segment_->joined; segment_->joined < size;) nap();
  if (origin.pid == getpid()) close(origin.descriptor);
  std::set<std::pair<size_t, int>> gpus;
  for (int r = 0; r < size; ++r)
    gpus.emplace(segment_->members[r].host, segment_->members[r].device);
  if (std::ssize(gpus) != size) throw ncclInvalidUsage;  // "Duplicate GPU detected".
  cudaEventCreateWithFlags(&last_kernel_, cudaEventDisableTiming);
  ++cuda_double_counts.live_communicators;
}

bool ncclComm::has_gone(int peer) const {
  const Segment::Member& member = segment_->members[peer];
  return member.has_left || kill(member.pid, 0) != 0;
}

void ncclComm::connect(Traffic traffic, std::span<const Transfer> transfers) {
  const auto in_use = users_;
  if (is_released_) throw ncclInvalidArgument;
  for (const Transfer& transfer : transfers) {
    Pipe& pipe = segment_->pipe(traffic, rank, transfer);
    (transfer.is_send ? pipe.has_sender : pipe.has_receiver) = true;
  }
  for (const Transfer& transfer : transfers) {
    const Pipe& pipe = segment_->pipe(traffic, rank, transfer);
    for (; !pipe.has_sender || !pipe.has_receiver; nap()) {
      if (is_aborted_) throw ncclInternalError;
      if (has_gone(transfer.peer) && !(pipe.has_sender && pipe.has_receiver)) throw ncclRemoteError;
    }
  }
}

void ncclComm::exchange(Traffic traffic, std::span<const Transfer> transfers) {
  Segment::Member& self = segment_->members[rank];
  std::vector<Progress> all(transfers.begin(), transfers.end());
  while (!std::ranges::all_of(all, &Progress::is_done)) {
    const uint32_t rings_seen = self.doorbell;
    bool has_moved = false;
    std::set<Pipe*> taken;
    for (Progress& progress : all) {
      const int peer = progress.transfer.peer;
      Pipe& pipe = segment_->pipe(traffic, rank, progress.transfer);
      if (progress.is_done() || (peer != rank && taken.contains(&pipe))) continue;
      // Only a network connection breaks. Within a host, NCCL does not notice a death.
      const bool is_cut_off = segment_->members[peer].host != self.host && has_gone(peer);
      if (progress.advance(pipe)) {
        has_moved = true;
        segment_->members[peer].ring();
      } else if (is_cut_off) {
        async_error = ncclRemoteError;
      }
      if (!progress.is_done()) taken.insert(&pipe);
    }
    if (has_moved) continue;
    if (is_aborted_) return;
    self.sleep(rings_seen);
  }
}

void ncclComm::launch(cudaStream_t stream, Operation kernel) {
  const std::lock_guard lock(runtime_mutex());
  if (is_released_) throw ncclInvalidArgument;
  const uint64_t capture = capture_id(stream);
  if (std::exchange(last_capture_, capture) == capture) cudaStreamWaitEvent(stream, last_kernel_);
  cuda_double::launch(stream, [this, in_use = users_, kernel = std::move(kernel)] {
    if (!is_aborted_) kernel();
  });
  cudaEventRecord(last_kernel_, stream);
}

void ncclComm::release(bool abort) {
  if (abort) is_aborted_ = true;
  {
    const std::lock_guard lock(runtime_mutex());
    if (is_released_.exchange(true)) return;
  }
  segment_->members[rank].ring();
  while (users_.use_count() > 1) nap();
  segment_->members[rank].has_left = true;
  segment_ = nullptr;
  --cuda_double_counts.live_communicators;
}
