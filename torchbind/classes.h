// The holders of the bound classes, and the functions that give the classes their methods.
#pragma once

#include "torchbind/binder.h"

namespace dist_c10d::torchbind {

struct NcclOptions {
  Duration timeout;
  bool is_high_priority_stream;
};

template <>
struct Convert<NcclOptions> : ConvertBound<NcclOptions> {};

using BoundFrontend = Bound<std::monostate>;
using BoundNccl = BoundAs<ProcessGroup, NcclOptions>;
template <class Kind>
using BoundStore = BoundAs<Store, Kind>;

struct StoreClasses {
  ClassBinder store, file, hash, prefix, tcp;
};

void bind_work(const ClassBinder& work);
void bind_stores(const StoreClasses& classes);
void bind_process_group(const ClassBinder& group);
void bind_process_group_nccl(const ClassBinder& group, const ClassBinder& options);
void bind_frontend(const ClassBinder& frontend);
/// The in-place calls, as ops and as methods of the frontend.
void bind_calls(const ClassBinder& frontend);
void bind_functional();

/// Throws `InvalidArgument` if the group is live, and is not NCCL's.
void check_is_nccl(const ProcessGroup& group);

/// Tells a `load` that is in progress on this thread of a handle that it has to check.
void note_unpickled(const c10::intrusive_ptr<Bound<ProcessGroup>>& handle);

}  // namespace dist_c10d::torchbind
