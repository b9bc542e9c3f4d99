#include "dist_c10d/backend/nccl/plugin.h"

#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

namespace dist_c10d {
namespace {

/// libtorch's NCCL group, less its habit of ending the process after a fault. It has no option for
/// that, only environment variables, which would reach torch.distributed's groups too.
class SurvivingNccl final : public c10d::ProcessGroupNCCL {
 public:
  SurvivingNccl(const NcclSettings& settings, c10::intrusive_ptr<Options> options)
      : ProcessGroupNCCL(settings.store, settings.rank,
                         static_cast<int>(settings.global_ranks.size()), std::move(options)) {
    // The watchdog aborts the communicator, and leaves the error for getError().
    asyncErrorHandling_ = c10d::CleanUpOnly;
    heartbeatMonitor_->stop();
  }

 protected:
  void terminateProcess(const std::string& reason) override { TORCH_WARN(reason); }
};

std::string probe() {
  int devices = 0;
  const cudaError_t status = cudaGetDeviceCount(&devices);
  if (status == cudaSuccess && devices > 0) return "";
  cudaGetLastError();  // Clears it, so that it is not blamed on a later call.
  return c10::str("no GPU is usable (", cudaGetErrorString(status), ")");
}

c10::intrusive_ptr<c10d::Backend> create(const NcclSettings& settings) {
  auto options = SurvivingNccl::Options::create(settings.high_priority_stream);
  options->timeout = settings.timeout;
  options->group_name = settings.name;
  options->global_ranks_in_group.assign(settings.global_ranks.begin(), settings.global_ranks.end());
  return c10::make_intrusive<SurvivingNccl>(settings, std::move(options));
}

}  // namespace
}  // namespace dist_c10d

extern "C" DIST_C10D_API const dist_c10d::NcclPlugin dist_c10d_nccl_plugin = {dist_c10d::probe,
                                                                              dist_c10d::create};
