#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/env.h>

#include "backend/c10d/nccl/make_backend.h"
#include "backend/nccl_plugin.h"

namespace dist_c10d {
namespace {

std::string probe() {
  int devices = 0;
  const cudaError_t status = cudaGetDeviceCount(&devices);
  if (status == cudaSuccess && devices > 0) return "";
  cudaGetLastError();  // Clears it, so that it is not blamed on a later call.
  return c10::str("no GPU is usable (", cudaGetErrorString(status), ")");
}

std::string identify(c10::Device device) {
  cudaDeviceProp gpu{};
  C10_CUDA_CHECK(cudaGetDeviceProperties(&gpu, device.index()));
  // The instances of a partitioned GPU differ only in their UUIDs.
  return c10::str(c10::utils::get_env("NCCL_HOSTID").value_or(""), ":", gpu.pciDomainID, ":",
                  gpu.pciBusID, ":", gpu.pciDeviceID, ":",
                  std::hash<std::string_view>()({gpu.uuid.bytes, sizeof(gpu.uuid.bytes)}));
}

c10::Stream new_stream(c10::Device device, bool high_priority) {
  const c10::cuda::CUDAGuard on_device(device);
  cudaStream_t stream = nullptr;
  C10_CUDA_CHECK(
      cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, high_priority ? -1 : 0));
  return c10::cuda::getStreamFromExternal(stream, device.index());
}

uint64_t capture_id(const c10::Stream& stream) {
  cudaStream_t handle = c10::cuda::CUDAStream(stream).stream();
  if (handle == nullptr) return 0;  // The default stream cannot be captured.
  cudaStreamCaptureStatus status{};
  unsigned long long id = 0;
  C10_CUDA_CHECK(cudaStreamGetCaptureInfo(handle, &status, &id));
  return status == cudaStreamCaptureStatusNone ? 0 : id;
}

bool is_reached(const c10::Event& event) {
  // Otherwise a new thread's first call would make a context on device 0.
  const c10::cuda::CUDAGuard on_device(event.device_index());
  const c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
  return event.query();
}

}  // namespace
}  // namespace dist_c10d

extern "C" DIST_C10D_API const dist_c10d::NcclPlugin dist_c10d_nccl_plugin = {
    dist_c10d::probe,      dist_c10d::identify,   dist_c10d::make_nccl_backend,
    dist_c10d::new_stream, dist_c10d::capture_id, dist_c10d::is_reached};
