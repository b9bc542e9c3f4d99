// The methods of `ProcessGroup`.
#pragma once

#include "bindings/arguments.h"

namespace dist_c10d::bindings {

inline Named<int64_t> to_dict(const GroupStats& stats) {
  return {{"id", stats.id},
          {"created_unix_ns", std::chrono::nanoseconds(stats.created.time_since_epoch()).count()},
          {"calls", stats.calls},
          {"failed_calls", stats.failed_calls},
          {"bytes", stats.bytes},
          {"waiting_ns", stats.waiting.count()},
          {"moving_ns", stats.moving.count()}};
}

/// With the live group's rank and size, where the handle expects none.
inline std::string represent(Handle handle) {
  const auto shown = [&]() -> ProcessGroup {
    try {
      if (handle.is_inert()) return handle;
      return {handle.name(), handle.rank(), handle.size(), handle.shard_set()};
    } catch (const Error&) {
      return handle;  // No live group is the one that it expects.
    }
  };
  return "<dist_c10d.ProcessGroup " + to_string(shown()) + ">";
}

void bind_handle(const auto& group) {
  group
      .initializer("__init__(str name, int rank=-1, int size=-1, int shard_set=0) -> NoneType",
                   [](Text name, int64_t rank, int64_t size, int64_t shard_set) {
                     return ProcessGroup(name, rank, size, shard_set);
                   })
      .method("__repr__() -> str", &represent)
      .method("__getstate__() -> str[]", [](Handle self) { return self.state(); })
      .unpickler("__setstate__(str[] state) -> NoneType", &ProcessGroup::from_state)
      .method("name() -> str", [](Handle self) { return self.name(); })
      .method("rank() -> int", [](Handle self) { return self.rank(); })
      .method("size() -> int", [](Handle self) { return self.size(); })
      .method("ranks() -> int[]", [](Handle self) { return self.ranks(); })
      .method("stats() -> Dict(str, int)", [](Handle self) { return to_dict(self.stats()); })
      .method("split(int color, int key=0, str? name=None) -> ProcessGroup",
              [](Handle self, int64_t color, int64_t key, const std::optional<std::string>& name) {
                return self.split(color, key, name);
              })
      .method("merge(str name, int size) -> ProcessGroup",
              [](Handle self, Text name, int64_t size) { return self.merge(name, size); })
      .method("abort() -> NoneType", [](Handle self) { self.abort(); })
      .method("shutdown() -> NoneType", [](Handle self) { self.shutdown(); })
      .method("error() -> str?",
              [](Handle self) {
                const auto kind = self.error();
                return kind ? std::optional<std::string>(to_string(*kind)) : std::nullopt;
              })
      .method("failed_ranks() -> int[]", [](Handle self) { return self.failed_ranks(); })
      .method("rebuild() -> NoneType", [](Handle self) { self.rebuild(); })
      .method("shrink(int[]? exclude_ranks=None) -> NoneType",
              [](Handle self, const std::optional<std::vector<int>>& ranks) {
                ranks ? self.shrink(*ranks) : self.shrink();
              });
}

void bind_classic_collectives(const auto& group) {
  group
      .method("broadcast(Tensor tensor, int root=0) -> Work",
              [](Handle self, Tensor tensor, int64_t root) { return self.broadcast(tensor, root); })
      .method("allreduce(Tensor[] tensors, str op='sum') -> Work",
              [](Handle self, List tensors, Text op) {
                return self.allreduce(tensors, Arguments("all_reduce", self).op(op));
              })
      .method("allreduce_coalesced(Tensor[] tensors, str op='sum') -> Work",
              [](Handle self, List tensors, Text op) {
                return self.allreduce_coalesced(tensors,
                                                Arguments("all_reduce_coalesced", self).op(op));
              })
      .method("reduce(Tensor[] tensors, str op='sum', int root=0) -> Work",
              [](Handle self, List tensors, Text op, int64_t root) {
                return self.reduce(tensors, Arguments("reduce", self).op(op), root);
              })
      .method(
          "allgather(Tensor[][] output_lists, Tensor[] inputs) -> Work",
          [](Handle self, Lists outputs, List inputs) { return self.allgather(outputs, inputs); })
      .method("allgather_coalesced(Tensor[][] output_lists, Tensor[] inputs) -> Work",
              [](Handle self, Lists outputs, List inputs) {
                return self.allgather_coalesced(outputs, inputs);
              })
      .method("gather(Tensor[] outputs, Tensor input, int root=0) -> Work",
              [](Handle self, List outputs, Tensor input, int64_t root) {
                return self.gather(outputs, input, root);
              })
      .method("scatter(Tensor output, Tensor[] inputs, int root=0) -> Work",
              [](Handle self, Tensor output, List inputs, int64_t root) {
                return self.scatter(output, inputs, root);
              })
      .method("reduce_scatter(Tensor output, Tensor[] inputs, str op='sum') -> Work",
              [](Handle self, Tensor output, List inputs, Text op) {
                return self.reduce_scatter(output, inputs,
                                           Arguments("reduce_scatter", self).op(op));
              })
      .method(
          "alltoall_base(Tensor output, Tensor input, int[] output_splits, "
          "int[] input_splits) -> Work",
          [](Handle self, Tensor output, Tensor input, Sizes output_splits, Sizes input_splits) {
            return self.alltoall_base(output, input, output_splits, input_splits);
          })
      .method("alltoall(Tensor[] outputs, Tensor[] inputs) -> Work",
              [](Handle self, List outputs, List inputs) { return self.alltoall(outputs, inputs); })
      .method("barrier() -> Work", [](Handle self) { return self.barrier(); });
}

void bind_classic_messages(const auto& group) {
  group
      .method("send(Tensor[] tensors, int dst, int tag=0) -> Work",
              [](Handle self, List tensors, int64_t dst, int64_t tag) {
                return self.send(tensors, dst, tag);
              })
      .method("recv(Tensor[] tensors, int src, int tag=0) -> Work",
              [](Handle self, List tensors, int64_t src, int64_t tag) {
                return self.recv(tensors, src, tag);
              })
      .method(
          "recv_anysource(Tensor[] tensors, int tag=0) -> Work",
          [](Handle self, List tensors, int64_t tag) { return self.recv_anysource(tensors, tag); });
}

void bind_process_group(const auto& group) {
  bind_handle(group);
  bind_classic_collectives(group);
  bind_classic_messages(group);
}

}  // namespace dist_c10d::bindings
