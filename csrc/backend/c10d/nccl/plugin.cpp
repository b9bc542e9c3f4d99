#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/env.h>
#include <dlfcn.h>
#include <nccl.h>

#include <cstring>
#include <span>

#include "backend/c10d/nccl/make_backend.h"
#include "backend/c10d/nccl/probe.h"
#include "backend/nccl_plugin.h"
#include "base/mutex.h"
#include "dist_c10d/errors.h"

namespace dist_c10d {
namespace {

/// A function of the NCCL that libtorch uses, which may be newer than its header, or null.
template <class Function>
Function* find(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

bool nccl_is_at_least(int minor) {
  int version = 0;
  const auto get_version = find<decltype(ncclGetVersion)>("ncclGetVersion");
  return get_version && get_version(&version) == ncclSuccess &&
         version >= NCCL_VERSION(2, minor, 0);
}

std::string identify(c10::Device device) {
  cudaDeviceProp gpu{};
  C10_CUDA_CHECK(cudaGetDeviceProperties(&gpu, device.index()));
  const std::string host = c10::utils::get_env("NCCL_HOSTID").value_or("");
  // The instances of a partitioned GPU differ only in their UUIDs, which older versions ignore.
  if (!nccl_is_at_least(30))
    return concat(host, ":", gpu.pciDomainID, ":", gpu.pciBusID, ":", gpu.pciDeviceID);
  const std::string may_share = c10::utils::get_env("NCCL_MULTI_RANK_GPU_ENABLE").value_or("");
  if (std::strtoll(may_share.c_str(), nullptr, 0) != 0) return "";
  return concat(host, ":", std::hash<std::string_view>()({gpu.uuid.bytes, sizeof(gpu.uuid)}));
}

std::string asynchronous_error(ncclComm_t handle) {
  static const auto kGetError = find<decltype(ncclCommGetAsyncError)>("ncclCommGetAsyncError");
  ncclResult_t error = ncclSuccess;
  if (kGetError) kGetError(handle, &error);
  if (error == ncclSuccess || error == ncclInProgress) return "";
  return concat("NCCL reports: ", find<decltype(ncclGetErrorString)>("ncclGetErrorString")(error),
                ": ", find<decltype(ncclGetLastError)>("ncclGetLastError")(handle));
}

NcclConnection connect(const NcclSettings& settings) {
  warn_if_kernels_load_lazily();
  const auto [backend, address] = make_nccl_backend(settings);
  // NOLINTNEXTLINE(performance-no-int-to-ptr): libtorch gives it as an integer.
  const auto handle = reinterpret_cast<ncclComm_t>(address);
  NcclConnection connection{backend, {.error = [handle] { return asynchronous_error(handle); }}};
  if (const auto revoke = find<ncclResult_t(ncclComm_t, int)>("ncclCommRevoke"))
    connection.controls.revoke = [=] { revoke(handle, /*revokeFlags=*/0); };
  return connection;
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

uint8_t* new_flag(c10::Device device) {
  constexpr size_t kPageBytes = 4096;
  static struct {
    Mutex mutex;
    std::span<uint8_t> bytes GUARDED_BY(mutex);
  } spare;
  const MutexLock lock(spare.mutex);
  if (spare.bytes.empty()) {
    const c10::cuda::CUDAGuard on_device(device);
    const c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
    void* page = nullptr;
    C10_CUDA_CHECK(cudaHostAlloc(&page, kPageBytes, cudaHostAllocPortable));
    spare.bytes = {static_cast<uint8_t*>(std::memset(page, 0, kPageBytes)), kPageBytes};
  }
  return std::exchange(spare.bytes, spare.bytes.subspan(1)).data();
}

void set_flag(const c10::Stream& stream, uint8_t* flag, uint8_t value) {
  C10_CUDA_CHECK(cudaMemsetAsync(flag, value, 1, c10::cuda::CUDAStream(stream)));
}

}  // namespace
}  // namespace dist_c10d

extern "C" DIST_C10D_API const dist_c10d::NcclPlugin dist_c10d_nccl_plugin = {
    dist_c10d::probe_gpus, dist_c10d::identify,   dist_c10d::connect,  dist_c10d::new_stream,
    dist_c10d::capture_id, dist_c10d::is_reached, dist_c10d::new_flag, dist_c10d::set_flag};
