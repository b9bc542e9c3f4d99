#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>

#include "backend/c10d/nccl/make_backend.h"

namespace dist_c10d {
namespace {

/// Without its watchdog, which meets a fault by ending the process. There is no option for that,
/// only a variable, which would reach torch.distributed's groups too.
class UnwatchedNccl final : public c10d::nccl2::ProcessGroupNCCL {
 public:
  UnwatchedNccl(const NcclSettings& settings, c10::intrusive_ptr<Options> options)
      : ProcessGroupNCCL(settings.store, settings.rank,
                         static_cast<int>(settings.global_ranks.size()), std::move(options)) {
    setBoundDeviceId(settings.stream.device());
    eagerConnectSingleDevice(settings.stream.device());
    stopWatchdog();
  }

  // An override from torch 2.16, whose own is inline and calls what libtorch does not export.
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): it is not virtual before that.
  bool collectivesTimingEnabled() const { return false; }
};

}  // namespace

NcclBackend make_nccl_backend(const NcclSettings& settings) {
  return make_as<UnwatchedNccl>(settings);
}

}  // namespace dist_c10d
