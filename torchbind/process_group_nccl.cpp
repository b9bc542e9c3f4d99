// The classic NCCL classes. They exist in every build, so that files which hold them load.
#include <iomanip>

#include "dist_c10d/setup.h"
#include "torchbind/classes.h"

namespace dist_c10d::torchbind {
namespace {

using Self = const ProcessGroup&;
using Sizes = const std::vector<int64_t>&;

ProcessGroup checked(Self self) {
  check_is_nccl(self);
  return self;
}

}  // namespace

void check_is_nccl(const ProcessGroup& group) {
  std::string backend;
  try {
    backend = get_backend(group.name());
  } catch (const GroupNotFound&) {
    return;
  }
  if (!backend.ends_with("nccl")) {
    throw InvalidArgument("a ProcessGroupNCCL names ", std::quoted(group.name()),
                          ", whose backend is ", backend);
  }
}

void bind_process_group_nccl(const ClassBinder& group, const ClassBinder& options) {
  options.initializer(
      "__init__(int timeout=0, bool is_high_priority_stream=False) -> NoneType",
      [](Duration timeout, bool is_high_priority_stream) {
        return hold<Bound<NcclOptions>>(NcclOptions{timeout, is_high_priority_stream});
      });
  group
      .initializer(
          "__init__(AnyStore store, int rank, int size, ProcessGroupNCCLOptions options, "
          "str name) -> NoneType",
          [](const Store& store, int64_t rank, int64_t size, const NcclOptions& options,
             const std::string& name) {
            const GroupOptions settings{name, "nccl", options.timeout,
                                        options.is_high_priority_stream};
            return hold<BoundNccl>(new_standalone_group(size, rank, store, settings));
          })
      .method("__getstate__() -> str[]", [](Self self) { return self.state(); })
      .initializer("__setstate__(str[] state) -> NoneType",
                   [](const std::vector<std::string>& state) {
                     auto handle = hold<BoundNccl>(ProcessGroup::from_state(state));
                     note_unpickled(handle);
                     return handle;
                   })
      .method("rank() -> int", [](Self self) { return checked(self).rank(); })
      .method("size() -> int", [](Self self) { return checked(self).size(); })
      .method(
          "alltoall_base(Tensor output, Tensor input, int[] output_splits, "
          "int[] input_splits) -> Work",
          [](Self self, const at::Tensor& output, const at::Tensor& input, Sizes output_splits,
             Sizes input_splits) {
            return checked(self).alltoall_base(output, input, output_splits, input_splits);
          });
}

}  // namespace dist_c10d::torchbind
