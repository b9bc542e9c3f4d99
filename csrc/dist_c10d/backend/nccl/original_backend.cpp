#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include "dist_c10d/backend/nccl/make_backend.h"

namespace dist_c10d {
namespace {

/// There is no option for surviving a fault, only environment variables, which would reach
/// torch.distributed's groups too.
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

}  // namespace

c10::intrusive_ptr<c10d::Backend> make_nccl_backend(const NcclSettings& settings) {
  auto options = SurvivingNccl::Options::create(settings.high_priority_stream);
  options->timeout = settings.timeout;
  options->group_name = settings.name;
  options->global_ranks_in_group.assign(settings.global_ranks.begin(), settings.global_ranks.end());
  return c10::make_intrusive<SurvivingNccl>(settings, std::move(options));
}

}  // namespace dist_c10d
