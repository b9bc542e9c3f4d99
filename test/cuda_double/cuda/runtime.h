// What the parts of the CUDA runtime's double share, and what NCCL and the kernels need of it.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "cuda/device_count.h"
#include "cuda/queue.h"

namespace cuda_double {

/// Tests read these through `cuda_double_counts`.
struct Counts {
  std::atomic<int64_t> copies;
  std::atomic<int64_t> kernels;
  std::atomic<int64_t> allocations;
  std::atomic<int64_t> synchronizations;
  std::atomic<int64_t> streams;
  std::atomic<int64_t> live_communicators;
};
extern "C" Counts cuda_double_counts;

// The functions below throw `cudaError_t`.

/// Runs an entry point's body, and makes what it throws the result and the thread's last error.
cudaError_t api(const std::function<void()>& body);
/// Initialises CUDA, or throws in a child that was forked since. Waits while a kernel is loading.
void enter_context();
int current_device();
/// Where the bytes behind a device pointer are. The pointer itself faults, as it would on a host.
/// Any other pointer is returned as it is.
std::byte* host_address(const void* pointer);
/// Queues the operation or, during a capture, adds it to the graph.
void launch(cudaStream_t stream, Operation operation);
/// 0 unless the stream is being captured.
uint64_t capture_id(cudaStream_t stream);
/// Throws if a capture in progress forbids this thread calls such as `cudaMalloc`.
void check_unsafe_call();
void synchronize_device();
/// Waits for all that the device has been given, whatever is being captured.
void drain(int device);
/// Comes before each launch of the kernel with this name.
void load_kernel(const std::string& name);

/// For each captured stream, the last of its nodes that something depends on.
using Dependencies = std::map<cudaStream_t, size_t>;

struct Node {
  cudaStream_t stream;
  Dependencies dependencies;
  Operation operation;
};

}  // namespace cuda_double

struct CUgraph_st {
  std::vector<cuda_double::Node> nodes;
  std::vector<std::shared_ptr<void>> user_objects;
};

namespace cuda_double {

struct Capture {
  uint64_t id;
  cudaStreamCaptureMode mode;
  cudaStream_t origin;
  std::thread::id thread = std::this_thread::get_id();
  std::unique_ptr<CUgraph_st> graph = std::make_unique<CUgraph_st>();
  bool is_invalidated = false;
};

/// Guards streams, events and captures. Nobody waits while holding it.
std::recursive_mutex& runtime_mutex();
/// Every stream that was ever made.
std::vector<cudaStream_t>& all_streams();
CUstream_st& resolve(cudaStream_t stream);
/// As CUDA does, spoils the capture that a forbidden call concerns.
[[noreturn]] void invalidate(Capture& capture, cudaError_t error);

}  // namespace cuda_double

struct CUstream_st {
  int device = 0;
  int priority = 0;
  bool is_default = false;
  cuda_double::Queue queue;
  std::shared_ptr<cuda_double::Capture> capture;
  cuda_double::Dependencies dependencies;
};
