// Devices, errors, and the real kernels that cannot run.
#include <cuda.h>

#include <cstdlib>
#include <cstring>
#include <utility>

#include "cuda/runtime.h"

namespace cuda_double {
namespace {

constexpr size_t kMemoryBytes = size_t{8} << 30;

thread_local int device = 0;
thread_local cudaError_t last_error = cudaSuccess;
std::atomic<bool> is_unloading = false;

cudaError_t refuse_kernel() {
  return api([] { throw cudaErrorNoKernelImageForDevice; });
}

}  // namespace

Counts cuda_double_counts;

cudaError_t api(const std::function<void()>& body) {
  // The runtime shuts down before the exit handlers that were registered before its first use.
  [[maybe_unused]] static const int kUnloads = std::atexit([] { is_unloading = true; });
  try {
    if (is_unloading) throw cudaErrorCudartUnloading;
    enter_context();
    body();
    return cudaSuccess;
  } catch (const cudaError_t error) {
    return last_error = error;
  }
}

int current_device() { return device; }

}  // namespace cuda_double

using namespace cuda_double;

extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  return api([&] { *count = device_count(); });
}

cudaError_t cudaGetDevice(int* index) {
  *index = device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int index) {
  if (index < 0 || index >= kDevices) return last_error = cudaErrorInvalidDevice;
  device = index;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int index) {
  *properties = {};
  std::strcpy(properties->name, "CUDA double");
  properties->major = 9;
  // As the instances of a partitioned GPU do, they may share a bus id.
  properties->pciBusID = std::getenv("CUDA_DOUBLE_PARTITIONED") ? 0 : index;
  properties->uuid.bytes[0] = static_cast<char>(index);
  properties->totalGlobalMem = kMemoryBytes;
  properties->multiProcessorCount = 1;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = properties->maxThreadsPerMultiProcessor = 1024;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*index*/) {
  *value = attribute == cudaDevAttrComputeCapabilityMajor ? 9 : 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int /*index*/, int /*peer*/) {
  *can = 0;
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = *total = kMemoryBytes;
  return cudaSuccess;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice /*index*/, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = 1;
  return CUDA_SUCCESS;
}

// An AOTInductor package links these two, and calls them only if it has kernels of its own.
CUresult cuGetErrorString(CUresult /*error*/, const char** text) {
  *text = "the CUDA double runs no kernel";
  return CUDA_SUCCESS;
}
CUresult cuModuleUnload(CUmodule /*module*/) { return CUDA_ERROR_NOT_SUPPORTED; }

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  return refuse_kernel();
}

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): nvcc's names.
cudaError_t __cudaGetKernel() { return cudaSuccess; }
cudaError_t __cudaLaunchKernel() { return refuse_kernel(); }
cudaError_t __cudaPushCallConfiguration() { return cudaSuccess; }
cudaError_t __cudaPopCallConfiguration() { return cudaSuccess; }
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
}
