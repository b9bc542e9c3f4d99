// The classes `ProcessGroup` and `ProcessGroupNCCL`. The second exists in every build, so that
// files which hold one load.
#include <c10/util/ScopeExit.h>

#include "bindings/define.h"
#include "dist_c10d/embedding.h"
#include "dist_c10d/saved_file.h"
#include "dist_c10d/setup.h"
#include "frontend/recorded_groups.h"

namespace dist_c10d::bindings {
namespace {

using State = const std::vector<std::string>&;
using List = const Tensors&;

struct NcclGroup : ProcessGroup {};

/// Throws `InvalidArgument` if the group is live, and is not NCCL's.
ProcessGroup checked_nccl(Handle group) {
  std::string backend;
  try {
    backend = get_backend(group.name());
  } catch (const GroupNotFound&) {
    return group;
  }
  if (!backend.ends_with("nccl")) {
    throw InvalidArgument("a ProcessGroupNCCL names ", quote(group.name()), ", whose backend is ",
                          backend);
  }
  return group;
}

/// Every handle in a file passes through `__setstate__`, wherever it lies: in an attribute, in a
/// container, or frozen into a graph. So they are collected there, and no walk can miss one.
struct Unpickled {
  IValue object;
  ProcessGroup* handle;
  bool is_nccl;
};

thread_local std::vector<Unpickled>* unpickled = nullptr;

template <class T>
void note_unpickled(const IValue& object) {
  if (unpickled == nullptr) return note_for_first_call(contents_of<T>(object));
  unpickled->push_back({object, &contents_of<T>(object), std::is_same_v<T, NcclGroup>});
}

std::vector<Unpickled> unpickled_by(const std::function<void()>& load) {
  std::vector<Unpickled> found;
  const auto restore =
      c10::make_scope_exit([outer = std::exchange(unpickled, &found)] { unpickled = outer; });
  load();
  return found;
}

c10::Dict<std::string, int64_t> stats_of(Handle handle) {
  const GroupStats stats = handle.stats();
  c10::Dict<std::string, int64_t> dict;
  dict.insert("id", stats.id);
  dict.insert("created_unix_ns",
              std::chrono::nanoseconds(stats.created.time_since_epoch()).count());
  dict.insert("calls", stats.calls);
  dict.insert("failed_calls", stats.failed_calls);
  dict.insert("bytes", stats.bytes);
  dict.insert("waiting_ns", stats.waiting.count());
  dict.insert("moving_ns", stats.moving.count());
  return dict;
}

/// With the live group's rank and size, where the handle expects none.
std::string represent(ProcessGroup handle) {
  try {
    if (!handle.is_inert() && !handle.members())
      handle = {handle.name(), handle.rank(), handle.size(), handle.shard_set()};
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): no live group is what it expects.
  }
  return "<dist_c10d.ProcessGroup " + to_string(handle) + ">";
}

ReduceOp op_of(const char* call, Handle group, Text name) try {
  return parse_reduce_op(name);
} catch (const Error& error) {
  embedding::refuse_collective(call, group, error);
}

constexpr const char* kAllToAllBase =
    "alltoall_base(Tensor output, Tensor input, int[] output_splits, int[] input_splits) -> Work";

void define_process_group(Definitions& table) {
  Definer{table, Kind::Method, "ProcessGroup"}
      .add_constructor("__init__(str name, int rank=-1, int size=-1, int shard_set=0) -> NoneType",
                       [](Text name, int64_t rank, int64_t size, int64_t shard_set) {
                         return ProcessGroup(name, rank, size, shard_set);
                       })
      .add("__repr__() -> str", &represent)
      .add("__getstate__() -> str[]", &ProcessGroup::state)
      .add_constructor("__setstate__(str[] state) -> NoneType", &ProcessGroup::from_state,
                       note_unpickled<ProcessGroup>)
      .add("name() -> str", &ProcessGroup::name)
      .add("rank() -> int", &ProcessGroup::rank)
      .add("size() -> int", &ProcessGroup::size)
      .add("ranks() -> int[]", &ProcessGroup::ranks)
      .add("stats() -> Dict(str, int)", &stats_of)
      .add("split(int color, int key=0, str? name=None) -> ProcessGroup", &ProcessGroup::split)
      .add("merge(str name, int size) -> ProcessGroup", &ProcessGroup::merge)
      .add("abort() -> NoneType", &ProcessGroup::abort)
      .add("shutdown() -> NoneType", &ProcessGroup::shutdown)
      .add("error() -> str?",
           [](Handle self) {
             const auto kind = self.error();
             return kind ? IValue(to_string(*kind)) : IValue();
           })
      .add("failed_ranks() -> int[]", &ProcessGroup::failed_ranks)
      .add("rebuild() -> NoneType", &ProcessGroup::rebuild)
      .add("shrink(int[]? exclude_ranks=None) -> NoneType",
           [](Handle self, const std::optional<std::vector<int>>& ranks) {
             ranks ? self.shrink(*ranks) : self.shrink();
           })
      .add("send(Tensor[] tensors, int dst, int tag=0) -> Work", &ProcessGroup::send)
      .add("recv(Tensor[] tensors, int src, int tag=0) -> Work", &ProcessGroup::recv)
      .add("recv_anysource(Tensor[] tensors, int tag=0) -> Work", &ProcessGroup::recv_anysource);
}

void define_classic_collectives(Definitions& table) {
  Definer{table, Kind::Method, "ProcessGroup", /*is_collective=*/true}
      .add("broadcast(Tensor tensor, int root=0) -> Work", &ProcessGroup::broadcast)
      .add("allreduce(Tensor[] tensors, str op='sum') -> Work",
           [](Handle self, List tensors, Text op) {
             return self.allreduce(tensors, op_of("all_reduce", self, op));
           })
      .add("allreduce_coalesced(Tensor[] tensors, str op='sum') -> Work",
           [](Handle self, List tensors, Text op) {
             return self.allreduce_coalesced(tensors, op_of("all_reduce_coalesced", self, op));
           })
      .add("reduce(Tensor[] tensors, str op='sum', int root=0) -> Work",
           [](Handle self, List tensors, Text op, int64_t root) {
             return self.reduce(tensors, op_of("reduce", self, op), root);
           })
      .add("allgather(Tensor[][] output_lists, Tensor[] inputs) -> Work", &ProcessGroup::allgather)
      .add("allgather_coalesced(Tensor[][] output_lists, Tensor[] inputs) -> Work",
           &ProcessGroup::allgather_coalesced)
      .add("gather(Tensor[] outputs, Tensor input, int root=0) -> Work", &ProcessGroup::gather)
      .add("scatter(Tensor output, Tensor[] inputs, int root=0) -> Work", &ProcessGroup::scatter)
      .add("reduce_scatter(Tensor output, Tensor[] inputs, str op='sum') -> Work",
           [](Handle self, const at::Tensor& output, List inputs, Text op) {
             return self.reduce_scatter(output, inputs, op_of("reduce_scatter", self, op));
           })
      .add(kAllToAllBase, &ProcessGroup::alltoall_base)
      .add("alltoall(Tensor[] outputs, Tensor[] inputs) -> Work", &ProcessGroup::alltoall)
      .add("barrier() -> Work", &ProcessGroup::barrier);
}

void define_nccl_classes(Definitions& table) {
  using Splits = const std::vector<int64_t>&;
  Definer{table, Kind::Method, "ProcessGroupNCCLOptions"}.add_constructor(
      "__init__(int timeout=0, bool is_high_priority_stream=False) -> NoneType",
      [](Duration timeout, bool is_high) { return GroupOptions{{}, "nccl", timeout, is_high}; });
  Definer{table, Kind::Method, "ProcessGroupNCCL"}
      .add_constructor(
          "__init__(AnyStore store, int rank, int size, ProcessGroupNCCLOptions options, "
          "str name) -> NoneType",
          [](const Store& store, int64_t rank, int64_t size, GroupOptions options, Text name) {
            options.name = name;
            return NcclGroup{new_standalone_group(size, rank, store, options)};
          })
      .add("__getstate__() -> str[]", [](const NcclGroup& self) { return self.state(); })
      .add_constructor(
          "__setstate__(str[] state) -> NoneType",
          [](State state) { return NcclGroup{ProcessGroup::from_state(state)}; },
          note_unpickled<NcclGroup>)
      .add("rank() -> int", [](const NcclGroup& self) { return checked_nccl(self).rank(); })
      .add("size() -> int", [](const NcclGroup& self) { return checked_nccl(self).size(); })
      .add(kAllToAllBase, [](const NcclGroup& self, const at::Tensor& output,
                             const at::Tensor& input, Splits received, Splits sent) {
        return checked_nccl(self).alltoall_base(output, input, received, sent);
      });
}

std::vector<ProcessGroup> handles_in(const std::vector<Unpickled>& found) {
  return c10::fmap(found, [](const Unpickled& each) { return *each.handle; });
}

}  // namespace

void define_handles(Definitions& table) {
  define_process_group(table);
  define_classic_collectives(table);
  define_nccl_classes(table);
}

std::vector<ProcessGroup> handles_loaded_by(const std::function<void()>& load) {
  return handles_in(unpickled_by(load));
}

void load_with_live_groups(const std::map<std::string, std::string>& renames, bool creates,
                           const std::function<void()>& load) {
  const std::vector<Unpickled> found = unpickled_by(load);
  const auto bound = bind_to_live_groups(handles_in(found), renames, creates);
  for (size_t i = 0; i < found.size(); ++i) {
    *found[i].handle = bound[i];
    if (found[i].is_nccl && !bound[i].is_inert()) checked_nccl(bound[i]);
  }
}

}  // namespace dist_c10d::bindings
