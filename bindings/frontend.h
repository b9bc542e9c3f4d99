// The frontend's set-up methods. Those of calls.h are its methods too.
#pragma once

#include "bindings/arguments.h"
#include "dist_c10d/setup.h"

namespace dist_c10d::bindings {

inline Named<ProcessGroup> make_mesh(const Named<int64_t>& axes) {
  const auto groups = new_mesh(axes);
  Named<ProcessGroup> in_order;
  for (const auto& [name, extent] : axes) in_order.emplace_back(name, groups.at(name));
  return in_order;
}

void bind_setup(const auto& define) {
  define(
      "new_process_group_helper(int world_size, int rank, int[] group_ranks, str backend, "
      "AnyStore store, str? group_name=None, int timeout=0) -> ProcessGroup",
      [](int64_t size, int64_t rank, const std::vector<int>& group_ranks, Text backend,
         const Store& store, MaybeText name, Duration timeout) {
        return new_process_group_helper(size, rank, group_ranks, store, {name, backend, timeout});
      });
  define("get_process_group_by_name(str name) -> ProcessGroup",
         [](Text name) { return get_process_group_by_name(name); });
  define("get_name_of_process_group(ProcessGroup pg) -> str",
         [](const ProcessGroup& group) { return get_name_of_process_group(group); });

  define(
      "init_process_group(str? backend=None, str? init_method=None, int timeout_ms=0, "
      "int world_size=-1, int rank=-1, AnyStore? store=None, "
      "str group_name='world') -> ProcessGroup",
      [](MaybeText backend, MaybeText init_method, Duration timeout, int64_t size, int64_t rank,
         const std::optional<Store>& store, Text name) {
        return init_process_group(
            {backend.value_or(""), init_method.value_or(""), timeout, size, rank, store, name});
      });
  define(
      "new_group(int[]? ranks=None, int timeout_ms=0, str? backend=None, str? name=None, "
      "bool high_priority_stream=False, bool check_calls=False) -> ProcessGroup",
      [](const std::optional<std::vector<int>>& ranks, Duration timeout, MaybeText backend,
         MaybeText name, bool high_priority_stream, bool check_calls) {
        return new_group(ranks ? *ranks : get_process_group_ranks(),
                         {name, backend.value_or(""), timeout, high_priority_stream, check_calls});
      });
  define("new_mesh(Dict(str, int) axes) -> Dict(str, ProcessGroup)", &make_mesh);
  define("destroy_process_group(Group group=None) -> NoneType",
         [](const std::optional<ProcessGroup>& group) {
           group ? destroy_process_group(*group) : destroy_process_group();
         });
  define("available_backends() -> str[]", [] { return available_backends(); });
  define("world_info() -> ((int, int, int, int, str, int))", [] {
    const WorldInfo info = world_info();
    return std::tuple<int64_t, int64_t, int64_t, int64_t, std::string, int64_t>(
        info.rank, info.size, info.local_rank, info.local_size, info.master_addr, info.master_port);
  });
}

}  // namespace dist_c10d::bindings
