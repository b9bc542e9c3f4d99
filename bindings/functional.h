// The calls that return a new tensor.
#pragma once

#include "bindings/arguments.h"
#include "dist_c10d/functional.h"

namespace dist_c10d::bindings {

void bind_functional(const auto& define_op) {
  const auto define = [&](const char* schema, auto fn) {
    define_op(c10::str("functional_", schema, " -> Tensor"), fn);
  };

  define("all_reduce(Tensor x, str op='sum', Group group=None)",
         [](Tensor x, Text op, Handle group) {
           return functional::all_reduce(x, Arguments("all_reduce", group).op(op), group);
         });
  define("reduce_scatter(Tensor x, str op='sum', int dim=0, Group group=None, int[]? sizes=None)",
         [](Tensor x, Text op, int64_t dim, Handle group, Sizes sizes) {
           return functional::reduce_scatter(x, Arguments("reduce_scatter", group).op(op), dim,
                                             group, sizes);
         });
  define("broadcast(Tensor x, int? src=None, Group group=None, int? group_src=None)",
         [](Tensor x, MaybeInt src, Handle group, MaybeInt group_src) {
           return functional::broadcast(
               x, Arguments("broadcast", group).root("src", src, group_src), group);
         });
  define("all_gather(Tensor x, int dim=0, Group group=None, int[]? sizes=None)",
         &functional::all_gather);
  define(
      "all_to_all_single(Tensor x, int[]? output_split_sizes=None, int[]? input_split_sizes=None, "
      "Group group=None)",
      &functional::all_to_all_single);
  define("shard_dim_all_to_all(Tensor x, int gather_dim, int shard_dim, Group group=None)",
         &functional::shard_dim_all_to_all);
  define(
      "send_recv(Tensor x, int? dst=None, int? src=None, Group group=None, int? group_dst=None, "
      "int? group_src=None)",
      [](Tensor x, MaybeInt dst, MaybeInt src, Handle group, MaybeInt group_dst,
         MaybeInt group_src) {
        return functional::send_recv(x, either_rank("dst", dst, group_dst),
                                     either_rank("src", src, group_src), group);
      });
  define_op("functional_exchange(Tensor x, Tensor counts, Group group=None) -> ((Tensor, Tensor))",
            [](Tensor x, Tensor counts, Handle group) {
              functional::Exchanged received = functional::exchange(x, counts, group);
              return std::tuple(std::move(received.rows), std::move(received.counts));
            });
  define("copy_to_group(Tensor x, Group group=None)", &functional::copy_to_group);
  define("reduce_from_group(Tensor x, Group group=None)", &functional::reduce_from_group);
  define("gather_from_group(Tensor x, int dim=-1, Group group=None, int[]? sizes=None)",
         &functional::gather_from_group);
}

}  // namespace dist_c10d::bindings
