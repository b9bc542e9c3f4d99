#include "nccl/communicator.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <list>
#include <set>
#include <string>
#include <utility>

namespace cuda_double {
namespace {

void nap() { usleep(500); }

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

}  // namespace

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

int nccl_version() {
  const std::string wanted = variable("CUDA_DOUBLE_NCCL_VERSION");
  return wanted.empty() ? NCCL_VERSION_CODE : std::stoi(wanted);
}

}  // namespace cuda_double

using namespace cuda_double;

ncclComm::ncclComm(int rank, int size, bool is_blocking)
    : rank(rank), size(size), is_blocking(is_blocking) {
  if (rank < 0 || rank >= size || size > Segment::kMostMembers) throw ncclInvalidArgument;
}

void ncclComm::check_ready() const {
  if (is_released_ || async_error == ncclInProgress) throw ncclInvalidArgument;
  if (is_aborted_) throw ncclInvalidUsage;
}

void ncclComm::run(std::function<void()> call) {
  if (is_blocking) {
    ++threads_inside_;
    const ncclResult_t result = nccl_api(call);
    --threads_inside_;
    if (result != ncclSuccess) throw result;
    return;
  }
  async_error = ncclInProgress;
  job_ = std::async(std::launch::async, [this, call = std::move(call)] {
    cudaSetDevice(device_);
    ncclResult_t in_progress = ncclInProgress;
    async_error.compare_exchange_strong(in_progress, nccl_api(call));
  });
  throw ncclInProgress;
}

void ncclComm::join(const ncclUniqueId& id) {
  segment_ = Segment::map(id, size);
  cudaDeviceProp gpu{};
  cudaGetDeviceProperties(&gpu, device_);
  Segment::Member& self = segment_->members[rank];
  self.pid = getpid();
  self.gpu = nccl_version() >= NCCL_VERSION(2, 30, 0) ? gpu.uuid.bytes[0] : gpu.pciBusID;
  self.host = std::hash<std::string>()(variable("NCCL_HOSTID"));
  for (++segment_->joined; segment_->joined < size; nap()) {
    if (is_aborted_) throw ncclInternalError;
  }
  Segment::forget(id);
  check_gpus_differ();
  cudaEventCreateWithFlags(&last_kernel_, cudaEventDisableTiming);
  ++cuda_double_counts.live_communicators;
}

void ncclComm::check_gpus_differ() const {
  if (nccl_version() >= NCCL_VERSION(2, 30, 0) && variable("NCCL_MULTI_RANK_GPU_ENABLE") == "1")
    return;
  std::set<std::pair<size_t, int>> gpus;
  for (int r = 0; r < size; ++r) gpus.emplace(segment_->members[r].host, segment_->members[r].gpu);
  if (std::ssize(gpus) != size) throw ncclInvalidUsage;
}

Pipe& ncclComm::pipe_for(Traffic traffic, const Transfer& transfer) const {
  return transfer.is_send ? segment_->pipe(traffic, rank, transfer.peer)
                          : segment_->pipe(traffic, transfer.peer, rank);
}

void ncclComm::connect(Traffic traffic, std::span<const Transfer> transfers) {
  for (const Transfer& transfer : transfers) {
    Pipe& pipe = pipe_for(traffic, transfer);
    (transfer.is_send ? pipe.has_sender : pipe.has_receiver) = true;
  }
  for (const Transfer& transfer : transfers) {
    const Pipe& pipe = pipe_for(traffic, transfer);
    const auto is_connected = [&] { return pipe.has_sender && pipe.has_receiver; };
    for (; !is_connected(); nap()) {
      if (is_aborted_) throw ncclInternalError;
      if (segment_->members[transfer.peer].has_gone() && !is_connected()) throw ncclRemoteError;
    }
  }
}

bool ncclComm::step(Pipe& pipe, Transfer& left) {
  Segment::Member& peer = segment_->members[left.peer];
  // Only a network connection breaks, or knows how much was sent.
  const bool is_remote = peer.host != segment_->members[rank].host;
  const auto can_step = [&] { return left.is_send ? pipe.can_send() : pipe.can_receive(); };
  if (!can_step()) {
    if (is_remote && peer.has_gone() && !can_step()) async_error = ncclRemoteError;
    return false;
  }
  const auto bytes = left.bytes.first(std::min(left.bytes.size(), Pipe::kSlotBytes));
  if (is_remote && !left.is_send && pipe.next_size() > bytes.size()) {
    last_warning = "NET/Socket : message truncated";
    async_error = ncclInvalidUsage;
    return false;
  }
  left.is_send ? pipe.send(bytes) : pipe.receive(bytes);
  left.bytes = left.bytes.subspan(bytes.size());
  peer.ring();
  return true;
}

void ncclComm::exchange(Traffic traffic, std::span<const Transfer> transfers) {
  Segment::Member& self = segment_->members[rank];
  std::list<Transfer> unfinished(transfers.begin(), transfers.end());
  while (!unfinished.empty()) {
    const uint32_t rings_seen = self.doorbell;
    bool has_moved = false;
    std::set<std::pair<int, bool>> taken;
    for (auto left = unfinished.begin(); left != unfinished.end();) {
      const bool has_stepped =
          taken.emplace(left->peer, left->is_send).second && step(pipe_for(traffic, *left), *left);
      has_moved |= has_stepped;
      left = has_stepped && left->bytes.empty() ? unfinished.erase(left) : std::next(left);
    }
    if (has_moved) continue;
    if (is_aborted_) return;
    self.sleep(rings_seen);
  }
}

void ncclComm::launch(cudaStream_t stream, Operation kernel) {
  enter_context();
  const std::lock_guard lock(runtime_mutex());
  if (is_released_) throw ncclInvalidArgument;
  const uint64_t capture = capture_id(stream);
  if (std::exchange(last_capture_, capture) == capture) cudaStreamWaitEvent(stream, last_kernel_);
  cuda_double::launch(stream, [this, in_use = users_, kernel = std::move(kernel)] {
    if (!is_aborted_) kernel();
  });
  cudaEventRecord(last_kernel_, stream);
}

void ncclComm::revoke() {
  is_aborted_ = true;
  if (job_.valid()) job_.wait();
}

void ncclComm::release(bool abort) {
  if (threads_inside_ != 0) {
    std::fputs("CUDA double: a communicator was freed while a thread was inside it\n", stderr);
    std::abort();
  }
  if (abort) revoke();
  {
    const std::lock_guard lock(runtime_mutex());
    if (is_released_.exchange(true) || !segment_) return;
  }
  segment_->members[rank].ring();
  while (users_.use_count() > 1) nap();
  drain(device_);  // As freeing its memory does.
  segment_->members[rank].has_left = true;
  segment_ = nullptr;
  if (last_kernel_ != nullptr) --cuda_double_counts.live_communicators;
}
