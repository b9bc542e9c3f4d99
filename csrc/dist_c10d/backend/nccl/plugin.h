// The interface of libdist_c10d_nccl.so, which is loaded on demand so that the library runs where
// CUDA is missing.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "dist_c10d/types.h"

namespace dist_c10d {

struct NcclSettings {
  c10::intrusive_ptr<c10d::Store> store;
  int rank = 0;
  std::vector<int> global_ranks;
  std::string name;
  Duration timeout{};
  bool high_priority_stream = false;
};

struct NcclPlugin {
  /// Why NCCL cannot run, or an empty string.
  std::string (*probe)();
  /// Does not communicate: NCCL connects at its first call.
  c10::intrusive_ptr<c10d::Backend> (*create)(const NcclSettings& settings);
};

inline constexpr const char* kNcclPluginSymbol = "dist_c10d_nccl_plugin";

}  // namespace dist_c10d
