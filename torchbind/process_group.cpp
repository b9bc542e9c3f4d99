#include "torchbind/arguments.h"
#include "torchbind/classes.h"

namespace dist_c10d::torchbind {
namespace {

using Self = const ProcessGroup&;
using Tensor = const at::Tensor&;
using List = const Tensors&;
using Lists = const std::vector<Tensors>&;
using Sizes = const std::vector<int64_t>&;
using Text = const std::string&;

c10::Dict<std::string, int64_t> to_dict(const GroupStats& stats) {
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

void bind_handle(const ClassBinder& group) {
  group
      .initializer("__init__(str name, int rank=-1, int size=-1) -> NoneType",
                   [](Text name, int64_t rank, int64_t size) {
                     return hold<Bound<ProcessGroup>>(ProcessGroup(name, rank, size));
                   })
      .method("__getstate__() -> str[]", [](Self self) { return self.state(); })
      .initializer("__setstate__(str[] state) -> NoneType",
                   [](const std::vector<std::string>& state) {
                     auto handle = hold<Bound<ProcessGroup>>(ProcessGroup::from_state(state));
                     note_unpickled(handle);
                     return handle;
                   })
      .method("name() -> str", [](Self self) { return self.name(); })
      .method("rank() -> int", [](Self self) { return self.rank(); })
      .method("size() -> int", [](Self self) { return self.size(); })
      .method("ranks() -> int[]", [](Self self) { return self.ranks(); })
      .method("stats() -> Dict(str, int)", [](Self self) { return to_dict(self.stats()); })
      .method("split(int color, int key=0, str? name=None) -> ProcessGroup",
              [](Self self, int64_t color, int64_t key, const std::optional<std::string>& name) {
                return self.split(color, key, name);
              })
      .method("merge(str name, int size) -> ProcessGroup",
              [](Self self, Text name, int64_t size) { return self.merge(name, size); })
      .method("abort() -> NoneType", [](Self self) { self.abort(); })
      .method("shutdown() -> NoneType", [](Self self) { self.shutdown(); })
      .method("error() -> str?",
              [](Self self) {
                const auto kind = self.error();
                return kind ? std::optional<std::string>(to_string(*kind)) : std::nullopt;
              })
      .method("failed_ranks() -> int[]", [](Self self) { return self.failed_ranks(); })
      .method("rebuild() -> NoneType", [](Self self) { self.rebuild(); })
      .method("shrink(int[] exclude_ranks) -> NoneType",
              [](Self self, const std::vector<int>& ranks) { self.shrink(ranks); });
}

void bind_classic_calls(const ClassBinder& group) {
  group
      .method("broadcast(Tensor tensor, int root=0) -> Work",
              [](Self self, Tensor tensor, int64_t root) { return self.broadcast(tensor, root); })
      .method("allreduce(Tensor[] tensors, str op='sum') -> Work",
              [](Self self, List tensors, Text op) {
                return self.allreduce(tensors, Arguments("all_reduce", self).op(op));
              })
      .method("allreduce_coalesced(Tensor[] tensors, str op='sum') -> Work",
              [](Self self, List tensors, Text op) {
                return self.allreduce_coalesced(tensors,
                                                Arguments("all_reduce_coalesced", self).op(op));
              })
      .method("reduce(Tensor[] tensors, str op='sum', int root=0) -> Work",
              [](Self self, List tensors, Text op, int64_t root) {
                return self.reduce(tensors, Arguments("reduce", self).op(op), root);
              })
      .method("allgather(Tensor[][] output_lists, Tensor[] inputs) -> Work",
              [](Self self, Lists outputs, List inputs) { return self.allgather(outputs, inputs); })
      .method("allgather_coalesced(Tensor[][] output_lists, Tensor[] inputs) -> Work",
              [](Self self, Lists outputs, List inputs) {
                return self.allgather_coalesced(outputs, inputs);
              })
      .method("gather(Tensor[] outputs, Tensor input, int root=0) -> Work",
              [](Self self, List outputs, Tensor input, int64_t root) {
                return self.gather(outputs, input, root);
              })
      .method("scatter(Tensor output, Tensor[] inputs, int root=0) -> Work",
              [](Self self, Tensor output, List inputs, int64_t root) {
                return self.scatter(output, inputs, root);
              })
      .method("reduce_scatter(Tensor output, Tensor[] inputs, str op='sum') -> Work",
              [](Self self, Tensor output, List inputs, Text op) {
                return self.reduce_scatter(output, inputs,
                                           Arguments("reduce_scatter", self).op(op));
              })
      .method(
          "alltoall_base(Tensor output, Tensor input, int[] output_splits, "
          "int[] input_splits) -> Work",
          [](Self self, Tensor output, Tensor input, Sizes output_splits, Sizes input_splits) {
            return self.alltoall_base(output, input, output_splits, input_splits);
          })
      .method("alltoall(Tensor[] outputs, Tensor[] inputs) -> Work",
              [](Self self, List outputs, List inputs) { return self.alltoall(outputs, inputs); })
      .method("send(Tensor[] tensors, int dst, int tag=0) -> Work",
              [](Self self, List tensors, int64_t dst, int64_t tag) {
                return self.send(tensors, dst, tag);
              })
      .method("recv(Tensor[] tensors, int src, int tag=0) -> Work",
              [](Self self, List tensors, int64_t src, int64_t tag) {
                return self.recv(tensors, src, tag);
              })
      .method(
          "recv_anysource(Tensor[] tensors, int tag=0) -> Work",
          [](Self self, List tensors, int64_t tag) { return self.recv_anysource(tensors, tag); })
      .method("barrier() -> Work", [](Self self) { return self.barrier(); });
}

}  // namespace

void bind_process_group(const ClassBinder& group) {
  bind_handle(group);
  bind_classic_calls(group);
}

}  // namespace dist_c10d::torchbind
