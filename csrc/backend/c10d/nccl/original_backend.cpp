#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include "backend/c10d/nccl/make_backend.h"
#include "base/limits.h"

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
    communicator_ = devNCCLCommMap_.begin()->second;
    ncclStreams_.begin()->second = c10::cuda::CUDAStream(settings.stream);
  }

  c10d::ErrorType getError() override {
    return checkForNCCLErrors(communicator_) ? c10d::ErrorType::COMM_ERROR
                                             : c10d::ErrorType::SUCCESS;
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

 private:
  std::shared_ptr<c10d::NCCLComm> communicator_;
};

}  // namespace

c10::intrusive_ptr<c10d::Backend> make_nccl_backend(const NcclSettings& settings) {
  auto options = UnwatchedNccl::Options::create(settings.high_priority_stream);
  options->timeout = kLongestTimeout;
  options->group_name = settings.name;
  options->global_ranks_in_group.assign(settings.global_ranks.begin(), settings.global_ranks.end());
  return c10::make_intrusive<UnwatchedNccl>(settings, std::move(options));
}

}  // namespace dist_c10d
