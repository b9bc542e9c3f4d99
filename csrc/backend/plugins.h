// The backends that live in libraries of their own, beside this one.
#pragma once

#include <string>

#include "backend/nccl_plugin.h"

namespace dist_c10d {

/// Throws `Unavailable`, with the reason, unless NCCL can run.
const NcclPlugin& nccl_plugin();

/// The same, but null if it cannot.
const NcclPlugin* find_nccl_plugin();

/// Loads the library that registers "mpi". Throws `Unavailable`, with the reason. Its MPI stays out
/// of the global namespace until a group uses it.
void load_mpi_plugin();

}  // namespace dist_c10d
