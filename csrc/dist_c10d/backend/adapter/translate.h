// Our collectives in terms of c10d's.
#pragma once

#include "dist_c10d/backend/backend.h"
#include "dist_c10d/interop.h"

namespace dist_c10d {

/// A c10d process group that hands CPU and CUDA tensors alike to `backend`.
c10::intrusive_ptr<c10d::ProcessGroup> wrap_backend(
    const c10::intrusive_ptr<c10d::Backend>& backend);

/// The block as a tensor that any backend can move: as bytes, if its dtype is an unusual one.
at::Tensor movable_view(const Block& block);

/// Throws `Unavailable` for a reduction that NCCL lacks.
void check_nccl_can(const Collective& call);

/// Makes the call and waits for it. NCCL has faster forms for tensors that lie in one piece.
void run_on_c10d(c10d::ProcessGroup& group, const Collective& call, int rank, bool is_nccl);

}  // namespace dist_c10d
