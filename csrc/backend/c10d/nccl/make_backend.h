#pragma once

#include "backend/nccl_plugin.h"

namespace dist_c10d {

/// libtorch's NCCL backend, connected. It keeps no deadline and never acts on a fault, but reports
/// one through `getError`. torch 2.16 replaced that backend with one called nccl2, so there are two
/// definitions, and the build picks one.
c10::intrusive_ptr<c10d::Backend> make_nccl_backend(const NcclSettings& settings);

}  // namespace dist_c10d
