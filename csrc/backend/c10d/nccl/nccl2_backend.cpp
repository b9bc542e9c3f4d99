#include <ATen/ops/empty.h>

#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>

#include "backend/c10d/nccl/make_backend.h"
#include "base/limits.h"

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

  c10d::ErrorType getError() override {
    ncclResult_t error = ncclSuccess;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): libtorch gives it as an integer.
    (void)getNcclApi()->commGetAsyncError(reinterpret_cast<ncclComm_t>(getCommPtr()), &error);
    return error == ncclSuccess ? c10d::ErrorType::SUCCESS : c10d::ErrorType::COMM_ERROR;
  }
};

/// NCCL connects two members inside the first call that needs them, and waits there for both. This
/// backend holds a lock meanwhile that its abort needs. So that is done now, where a wait can be
/// walked away from.
void connect_members(c10d::Backend& backend, c10::Device device) {
  // Each pair's connection takes GPU memory.
  constexpr int kMostMembersToPair = 16;
  const int size = backend.getSize();
  const auto bytes = [&] {
    return at::empty({size, 1}, at::dtype(at::kByte).device(device)).unbind();
  };
  std::vector<at::Tensor> sent = bytes();
  std::vector<at::Tensor> received = bytes();
  std::vector<at::Tensor> reduced = {sent[0]};
  backend.allreduce(reduced)->wait();
  if (size <= kMostMembersToPair) backend.alltoall(received, sent)->wait();
}

}  // namespace

c10::intrusive_ptr<c10d::Backend> make_nccl_backend(const NcclSettings& settings) {
  auto options = UnwatchedNccl::Options::create(settings.high_priority_stream);
  options->timeout = kLongestTimeout;
  options->group_name = settings.name;
  options->global_ranks_in_group.assign(settings.global_ranks.begin(), settings.global_ranks.end());
  auto backend = c10::make_intrusive<UnwatchedNccl>(settings, std::move(options));
  connect_members(*backend, settings.stream.device());
  return backend;
}

}  // namespace dist_c10d
