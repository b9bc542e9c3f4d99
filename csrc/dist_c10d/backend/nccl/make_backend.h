#pragma once

#include "dist_c10d/backend/nccl/plugin.h"

namespace dist_c10d {

/// libtorch's NCCL backend, less its habit of ending the process after a fault. torch 2.16 replaced
/// that backend with one called nccl2, so there are two definitions, and the build picks one.
c10::intrusive_ptr<c10d::Backend> make_nccl_backend(const NcclSettings& settings);

}  // namespace dist_c10d
