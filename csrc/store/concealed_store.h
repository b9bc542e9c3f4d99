#pragma once

#include "store/signed_store.h"

namespace dist_c10d {

/// A view for NCCL, which puts into its store the id that admits a process to a communicator.
/// Values are signed, and only the holders of the key can read them. Counters are neither, and
/// are seen only by `add`.
Store concealed(const SignedStore& store, Duration timeout);

}  // namespace dist_c10d
