#include "dist_c10d/backend/nccl/plugin.h"

#include <cuda_runtime_api.h>

#include "dist_c10d/backend/nccl/make_backend.h"

namespace dist_c10d {
namespace {

std::string probe() {
  int devices = 0;
  const cudaError_t status = cudaGetDeviceCount(&devices);
  if (status == cudaSuccess && devices > 0) return "";
  cudaGetLastError();  // Clears it, so that it is not blamed on a later call.
  return c10::str("no GPU is usable (", cudaGetErrorString(status), ")");
}

}  // namespace
}  // namespace dist_c10d

extern "C" DIST_C10D_API const dist_c10d::NcclPlugin dist_c10d_nccl_plugin = {
    dist_c10d::probe, dist_c10d::make_nccl_backend};
