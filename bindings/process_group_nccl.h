// The classic NCCL classes. They exist in every build, so that files which hold them load.
#pragma once

#include "bindings/arguments.h"
#include "dist_c10d/setup.h"

namespace dist_c10d::bindings {

/// Throws `InvalidArgument` if the group is live, and is not NCCL's.
inline void check_is_nccl(const ProcessGroup& group) {
  std::string backend;
  try {
    backend = get_backend(group.name());
  } catch (const GroupNotFound&) {
    return;
  }
  if (!backend.ends_with("nccl")) {
    throw InvalidArgument("a ProcessGroupNCCL names ", quote(group.name()), ", whose backend is ",
                          backend);
  }
}

inline ProcessGroup checked_nccl(Handle self) {
  check_is_nccl(self);
  return self;
}

void bind_process_group_nccl(const auto& group, const auto& options) {
  options.initializer("__init__(int timeout=0, bool is_high_priority_stream=False) -> NoneType",
                      [](Duration timeout, bool is_high_priority_stream) {
                        return NcclOptions{timeout, is_high_priority_stream};
                      });
  group
      .initializer(
          "__init__(AnyStore store, int rank, int size, ProcessGroupNCCLOptions options, "
          "str name) -> NoneType",
          [](const Store& store, int64_t rank, int64_t size, const NcclOptions& options,
             const std::string& name) {
            const GroupOptions settings{name, "nccl", options.timeout,
                                        options.is_high_priority_stream};
            return NcclGroup{new_standalone_group(size, rank, store, settings)};
          })
      .method("__getstate__() -> str[]", [](Handle self) { return self.state(); })
      .unpickler("__setstate__(str[] state) -> NoneType",
                 [](const std::vector<std::string>& state) {
                   return NcclGroup{ProcessGroup::from_state(state)};
                 })
      .method("rank() -> int", [](Handle self) { return checked_nccl(self).rank(); })
      .method("size() -> int", [](Handle self) { return checked_nccl(self).size(); })
      .method(
          "alltoall_base(Tensor output, Tensor input, int[] output_splits, "
          "int[] input_splits) -> Work",
          [](Handle self, const at::Tensor& output, const at::Tensor& input, Sizes output_splits,
             Sizes input_splits) {
            return checked_nccl(self).alltoall_base(output, input, output_splits, input_splits);
          });
}

}  // namespace dist_c10d::bindings
