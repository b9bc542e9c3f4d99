// A communicator is a piece of memory that its members map, with pipes between each two.
#pragma once

#include <nccl.h>

#include <span>

#include "cuda/runtime.h"

namespace cuda_double {

/// Each kind keeps its own order.
enum class Traffic : uint8_t { Collectives, Messages, Bootstrap };

struct Transfer {
  bool is_send;
  int peer;
  std::span<std::byte> bytes;
  /// Describes the call. NCCL compares nothing, and may hang or corrupt data if the two ends
  /// differ. The double always hangs.
  uint64_t label = 0;
};

/// What `ncclRedOpCreatePreMulSum` was given.
struct Premultiplier {
  const std::byte* on_device = nullptr;
  uint64_t immediate = 0;
};

struct Segment;

ncclUniqueId new_unique_id();
/// Runs an entry point's body, which may throw `ncclResult_t` or `cudaError_t`.
ncclResult_t nccl_api(const std::function<void()>& body);

}  // namespace cuda_double

struct ncclComm {
  using Traffic = cuda_double::Traffic;
  using Transfer = cuda_double::Transfer;

  /// Blocks until every member has come, for ever if one does not.
  ncclComm(const ncclUniqueId& id, int rank, int size);

  /// The first transfer in each direction blocks the host until the other end makes its own.
  void connect(Traffic traffic, std::span<const Transfer> transfers);
  /// Moves all of them together. After an abort it moves only what it can without waiting.
  void exchange(Traffic traffic, std::span<const Transfer> transfers);
  /// Kernels run in the order of their launches, whatever their streams.
  void launch(cudaStream_t stream, cuda_double::Operation kernel);
  /// Waits for its kernels to end, and for the graphs that hold some to be destroyed.
  void release(bool abort);

  const int rank;
  const int size;
  std::atomic<ncclResult_t> async_error = ncclSuccess;
  std::vector<cuda_double::Premultiplier> premultipliers;

 private:
  bool has_gone(int peer) const;

  std::shared_ptr<cuda_double::Segment> segment_;
  /// Each kernel holds a copy.
  std::shared_ptr<void> users_ = std::make_shared<int>();
  std::atomic<bool> is_aborted_ = false;
  std::atomic<bool> is_released_ = false;
  cudaEvent_t last_kernel_ = nullptr;
  uint64_t last_capture_ = 0;
};
