#pragma once

#include <nccl.h>

#include <future>
#include <span>

#include "cuda/runtime.h"
#include "nccl/segment.h"

namespace cuda_double {

struct Transfer {
  bool is_send;
  int peer;
  std::span<std::byte> bytes;
};

/// What `ncclRedOpCreatePreMulSum` was given.
struct Premultiplier {
  const std::byte* on_device = nullptr;
  uint64_t immediate = 0;
};

/// Runs an entry point's body, which may throw `ncclResult_t` or `cudaError_t`.
ncclResult_t nccl_api(const std::function<void()>& body);
/// That of the header, or `CUDA_DOUBLE_NCCL_VERSION`.
int nccl_version();
/// What `ncclGetLastError` gives.
inline std::atomic<const char*> last_warning = "";

}  // namespace cuda_double

struct ncclComm {
  using Traffic = cuda_double::Traffic;
  using Transfer = cuda_double::Transfer;

  ncclComm(int rank, int size, bool is_blocking);

  /// Runs a call that may wait for peers. Unless the communicator blocks, that happens on a thread,
  /// and this throws `ncclInProgress`.
  void run(std::function<void()> call);
  /// Throws unless a new call may begin.
  void check_ready() const;

  /// Waits until every member has come.
  void join(const ncclUniqueId& id);
  /// The first transfer in each direction waits until the other end makes its own.
  void connect(Traffic traffic, std::span<const Transfer> transfers);
  /// Moves all of them together. After an abort it moves only what it can without waiting.
  void exchange(Traffic traffic, std::span<const Transfer> transfers);
  /// Kernels run in the order of their launches, whatever their streams.
  void launch(cudaStream_t stream, cuda_double::Operation kernel);
  /// Ends its kernels and the calls that are inside it, and frees nothing.
  void revoke();
  /// Waits for the device, and for the graphs that hold its kernels to be destroyed.
  void release(bool abort);

  const int rank;
  const int size;
  const bool is_blocking;
  std::atomic<ncclResult_t> async_error = ncclSuccess;
  std::vector<cuda_double::Premultiplier> premultipliers;

 private:
  cuda_double::Pipe& pipe_for(Traffic traffic, const Transfer& transfer) const;
  bool step(cuda_double::Pipe& pipe, Transfer& left);
  void check_gpus_differ() const;

  const int device_ = cuda_double::current_device();
  std::shared_ptr<cuda_double::Segment> segment_;
  /// Each kernel holds a copy.
  std::shared_ptr<void> users_ = std::make_shared<int>();
  std::atomic<int> threads_inside_ = 0;
  std::future<void> job_;
  std::atomic<bool> is_aborted_ = false;
  std::atomic<bool> is_released_ = false;
  cudaEvent_t last_kernel_ = nullptr;
  uint64_t last_capture_ = 0;
};
