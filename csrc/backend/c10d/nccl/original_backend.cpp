#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include "backend/c10d/nccl/make_backend.h"

namespace dist_c10d {
namespace {

/// Without its watchdog, which meets a fault by sleeping for a minute and then ending the process.
/// There is no option for that, only variables, which would reach torch.distributed's groups too.
class UnwatchedNccl final : public c10d::ProcessGroupNCCL {
 public:
  UnwatchedNccl(const NcclSettings& settings, c10::intrusive_ptr<Options> options)
      : ProcessGroupNCCL(settings.store, settings.rank,
                         static_cast<int>(settings.global_ranks.size()), std::move(options)) {
    terminateProcessGroup_ = true;
    heartbeatMonitor_->stop();
    blockingWait_ = false;
    eagerConnectSingleDevice(settings.stream.device());
    ncclStreams_.begin()->second = c10::cuda::CUDAStream(settings.stream);
  }

 protected:
  /// Keeps the work out of the flight recorder, where only the watchdog would let go of its events.
  c10::intrusive_ptr<WorkNCCL> initWork(at::Device& device, int rank, c10d::OpType type,
                                        bool is_message, const char* title,
                                        const std::vector<at::Tensor>& inputs,
                                        const std::vector<at::Tensor>& outputs,
                                        bool /*record*/) override {
    return ProcessGroupNCCL::initWork(device, rank, type, is_message, title, inputs, outputs,
                                      false);
  }
};

}  // namespace

NcclBackend make_nccl_backend(const NcclSettings& settings) {
  return make_as<UnwatchedNccl>(settings);
}

}  // namespace dist_c10d
