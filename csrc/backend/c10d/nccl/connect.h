#pragma once

#include "backend/c10d/communicators.h"
#include "dist_c10d/store.h"

namespace dist_c10d {

inline constexpr Capabilities kNcclCapabilities = {.streams = true,
                                                   .tags = false,
                                                   .any_source = false,
                                                   .bitwise_ops = false,
                                                   .premultiplied_sums = true,
                                                   .coalescing = true,
                                                   .whole_tensors = true,
                                                   .uneven_lists = true,
                                                   .read_only_inputs = true};

/// Makes the communicators of the group with this name, which meet on `store`.
CommunicatorFactory nccl_communicator_factory(std::string name, Store store,
                                              Duration store_timeout);

}  // namespace dist_c10d
