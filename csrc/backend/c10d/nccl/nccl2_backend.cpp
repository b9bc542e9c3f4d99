#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/env.h>

#include <mutex>
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>

#include "backend/c10d/nccl/make_backend.h"
#include "base/limits.h"

namespace dist_c10d {
namespace {

using Nccl = c10d::nccl2::ProcessGroupNCCL;

c10::intrusive_ptr<c10d::Backend> make_unconnected(const NcclSettings& settings) {
  auto options = Nccl::Options::create(settings.high_priority_stream);
  options->timeout = kLongestTimeout;
  options->group_name = settings.name;
  options->global_ranks_in_group.assign(settings.global_ranks.begin(), settings.global_ranks.end());

  // Only this variable, which the constructor reads, keeps the watchdog from acting on a fault.
  // It gets its value back, since it reaches torch.distributed's groups too.
  constexpr const char* kErrorHandling = "TORCH_NCCL_ASYNC_ERROR_HANDLING";
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  const auto restore = c10::make_scope_exit([before = c10::utils::get_env(kErrorHandling)] {
    before ? c10::utils::set_env(kErrorHandling, before->c_str())
           : c10::utils::unset_env(kErrorHandling);
  });
  c10::utils::set_env(kErrorHandling, std::to_string(c10d::NoHandling).c_str());
  return c10::make_intrusive<Nccl>(settings.store, settings.rank,
                                   static_cast<int>(settings.global_ranks.size()),
                                   std::move(options));
}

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
  auto backend = make_unconnected(settings);
  backend->setBoundDeviceId(settings.stream.device());
  backend->eagerConnectSingleDevice(settings.stream.device());
  connect_members(*backend, settings.stream.device());
  return backend;
}

}  // namespace dist_c10d
