#pragma once

#include "backend/nccl_plugin.h"
#include "base/timing.h"

namespace dist_c10d {

struct NcclBackend {
  c10::intrusive_ptr<c10d::Backend> backend;
  /// Its `ncclComm_t`.
  int64_t handle;
};

/// libtorch's NCCL backend, connected. It keeps no deadline and never acts on a fault. torch 2.16
/// replaced that backend with one called nccl2, so there are two definitions, and the build picks
/// one.
NcclBackend make_nccl_backend(const NcclSettings& settings);

/// What the two have in common.
template <class Backend>
NcclBackend make_as(const NcclSettings& settings) {
  auto options = Backend::Options::create(settings.high_priority_stream);
  options->timeout = kLongestTimeout;
  options->group_name = settings.name;
  options->global_ranks_in_group.assign(settings.global_ranks.begin(), settings.global_ranks.end());
  // Whatever libtorch's variable says: its all-to-all takes a call in progress for an error.
  options->config.blocking = 1;
  const auto backend = c10::make_intrusive<Backend>(settings, std::move(options));
  return {backend, backend->getCommPtr()};
}

}  // namespace dist_c10d
