#include <c10/cuda/CUDAFunctions.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/env.h>

#include <mutex>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/lazy/LazyBackend.hpp>
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>

#include "dist_c10d/backend/nccl/make_backend.h"

namespace dist_c10d {
namespace {

using Nccl = c10d::nccl2::ProcessGroupNCCL;
// Not over Nccl, whose inline methods use symbols that libtorch does not export.
using WithPairs = c10d::LazyBackend<c10d::Backend>;

/// Before 2.16 it always did. The linter reads this file with an older torch's headers.
void connect_at_first_call(auto& options) {
  if constexpr (requires { options.lazy_init; }) options.lazy_init = true;
}

c10::intrusive_ptr<Nccl> make_communicator(const NcclSettings& settings, const std::string& members,
                                           int rank, int size) {
  auto options = Nccl::Options::create(settings.high_priority_stream);
  options->timeout = settings.timeout;
  options->group_name = settings.name + members;
  connect_at_first_call(*options);

  // Only this variable, which the constructor reads, keeps the watchdog from ending the process.
  // It gets its value back, since it reaches torch.distributed's groups too.
  constexpr const char* kErrorHandling = "TORCH_NCCL_ASYNC_ERROR_HANDLING";
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  const auto restore = c10::make_scope_exit([before = c10::utils::get_env(kErrorHandling)] {
    before ? c10::utils::set_env(kErrorHandling, before->c_str())
           : c10::utils::unset_env(kErrorHandling);
  });
  c10::utils::set_env(kErrorHandling, std::to_string(c10d::CleanUpOnly).c_str());
  return c10::make_intrusive<Nccl>(c10::make_intrusive<c10d::PrefixStore>(members, settings.store),
                                   rank, size, std::move(options));
}

/// "/p2p-0-3" from "tp/p2p-0-3-7". The last number counts over all the groups of a process, so the
/// two ends may disagree on it.
std::string members_of_pair(const std::string& name) {
  const size_t start = name.rfind('/');
  return name.substr(start, name.rfind('-') - start);
}

}  // namespace

c10::intrusive_ptr<c10d::Backend> make_nccl_backend(const NcclSettings& settings) {
  const int size = static_cast<int>(settings.global_ranks.size());
  // Each pair gets its own communicator, or a first message would wait for every member to connect.
  const auto make_pair = [settings](int rank, const std::string& name) {
    return make_communicator(settings, members_of_pair(name), rank, 2);
  };
  auto backend = c10::make_intrusive<WithPairs>(
      settings.rank, size, make_communicator(settings, "", settings.rank, size), make_pair);
  backend->setBoundDeviceId(at::Device(at::kCUDA, c10::cuda::current_device()));
  return backend;
}

}  // namespace dist_c10d
