// Questions about a group, messages and in-place collectives.
#pragma once

#include "bindings/arguments.h"
#include "dist_c10d/collectives.h"
#include "dist_c10d/messages.h"
#include "dist_c10d/setup.h"

namespace dist_c10d::bindings {

inline std::optional<Work> if_async(bool async_op, Work work) {
  return async_op ? std::optional(std::move(work)) : std::nullopt;
}

void bind_questions(const auto& define) {
  define("is_initialized() -> bool", [] { return is_initialized(); });
  define("get_rank(Group group=None) -> int", [](Handle group) { return get_rank(group); });
  define("get_world_size(Group group=None) -> int",
         [](Handle group) { return get_world_size(group); });
  define("get_backend(Group group=None) -> str", [](Handle group) { return get_backend(group); });
  define("get_group_rank(Group group, int global_rank) -> int",
         [](Handle group, int64_t rank) { return get_group_rank(group, rank); });
  define("get_global_rank(Group group, int group_rank) -> int",
         [](Handle group, int64_t rank) { return get_global_rank(group, rank); });
  define("get_process_group_ranks(Group group=None) -> int[]",
         [](Handle group) { return get_process_group_ranks(group); });
  define("wait_all(Work[] works, int timeout_ms=0) -> NoneType",
         [](const std::vector<Work>& works, Duration timeout) { wait_all(works, timeout); });
}

inline std::vector<Work> start_batch(const std::vector<Message>& messages, Duration timeout) {
  const ProcessGroup group = messages.empty() ? ProcessGroup() : messages.front().group;
  std::vector<P2POp> ops;
  for (const Message& message : messages) {
    if (message.op != "isend" && message.op != "irecv") {
      throw InvalidArgument("a message of a batch is an isend or an irecv, not ",
                            quote(message.op));
    }
    if (message.group.name() != group.name()) {
      throw InvalidArgument("the messages of a batch must be on one group");
    }
    ops.push_back({message.op == "isend" ? P2POp::Kind::Send : P2POp::Kind::Receive, message.tensor,
                   either_rank("peer", message.peer, message.group_peer), message.tag});
  }
  return batch_isend_irecv(ops, group, timeout);
}

void bind_messages(const auto& define) {
  const std::string to =
      "(Tensor tensor, int? dst=None, Group group=None, int tag=0, int? group_dst=None, "
      "int timeout_ms=0)";
  const std::string from =
      "(Tensor tensor, int? src=None, Group group=None, int tag=0, int? group_src=None, "
      "int timeout_ms=0)";
  const auto sending = [](auto call) {
    return [call](Tensor tensor, MaybeInt dst, Handle group, int64_t tag, MaybeInt group_dst,
                  Duration timeout) {
      return call(tensor, one_rank("dst", dst, group_dst), {group, tag, timeout});
    };
  };
  const auto receiving = [](auto call) {
    return [call](Tensor tensor, MaybeInt src, Handle group, int64_t tag, MaybeInt group_src,
                  Duration timeout) {
      return call(tensor, either_rank("src", src, group_src), {group, tag, timeout});
    };
  };
  define("send" + to + " -> NoneType", sending(&dist_c10d::send));
  define("isend" + to + " -> Work", sending(&isend));
  define("recv" + from + " -> int", receiving(&dist_c10d::recv));
  define("irecv" + from + " -> Work", receiving(&irecv));
  define(
      "send_recv(Tensor send_tensor, int? dst, Tensor recv_tensor, int? src=None, "
      "Group group=None, int tag=0, int? group_dst=None, int? group_src=None, "
      "int timeout_ms=0) -> NoneType",
      [](Tensor outgoing, MaybeInt dst, Tensor incoming, MaybeInt src, Handle group, int64_t tag,
         MaybeInt group_dst, MaybeInt group_src, Duration timeout) {
        send_recv(outgoing, one_rank("dst", dst, group_dst), incoming,
                  one_rank("src", src, group_src), {group, tag, timeout});
      });
  define(
      "batch_isend_irecv("
      "(str, Tensor, int?, Union(str, ProcessGroup, NoneType), int, int?)[] p2p_op_list, "
      "int timeout_ms=0) -> Work[]",
      &start_batch);
}

inline constexpr std::string_view kUsualParameters =
    "Group group=None, bool async_op=False, int timeout_ms=0) -> Work?";

/// A collective that has only the usual parameters after its `Leading` ones.
template <class... Leading>
void define_move(const auto& define, const char* name, const char* leading,
                 std::type_identity_t<Work (*)(Leading..., const CallOptions&)> call) {
  define(c10::str(name, "(", leading, ", ", kUsualParameters),
         [call](Leading... tensors, Handle group, bool async_op, Duration timeout) {
           return if_async(async_op, call(tensors..., {group, async_op, timeout}));
         });
}

/// The same, with an op in between.
template <class... Leading>
void define_reduction(
    const auto& define, const char* name, const char* leading,
    std::type_identity_t<Work (*)(Leading..., ReduceOp, const CallOptions&)> call) {
  define(c10::str(name, "(", leading, ", str op='sum', ", kUsualParameters),
         [name, call](Leading... tensors, Text op, Handle group, bool async_op, Duration timeout) {
           return if_async(async_op, call(tensors..., Arguments(name, group).op(op),
                                          {group, async_op, timeout}));
         });
}

void bind_unrooted(const auto& define) {
  define(
      "barrier(Group group=None, bool async_op=False, int[]? device_ids=None, "
      "int timeout_ms=0) -> Work?",
      [](Handle group, bool async_op, Sizes /*device_ids*/, Duration timeout) {
        return if_async(async_op, barrier({group, async_op, timeout}));
      });
  define(
      "monitored_barrier(Group group=None, int timeout_ms=0, "
      "bool wait_all_ranks=False) -> NoneType",
      [](Handle group, Duration timeout, bool /*wait_all_ranks*/) {
        monitored_barrier(group, timeout);
      });

  define_move<List, Tensor>(define, "all_gather", "Tensor[] tensor_list, Tensor tensor",
                            all_gather);
  for (const char* name : {"all_gather_into_tensor", "all_gather_single"}) {
    define_move<Tensor, Tensor>(define, name, "Tensor output_tensor, Tensor input_tensor",
                                all_gather_into_tensor);
  }
  define_move<Lists, List>(define, "all_gather_coalesced",
                           "Tensor[][] output_tensor_lists, Tensor[] input_tensor_list",
                           all_gather_coalesced);
  define_move<List, List>(define, "all_gather_into_tensor_coalesced",
                          "Tensor[] output_tensors, Tensor[] input_tensors",
                          all_gather_into_tensor_coalesced);
  define_move<Lists, List>(define, "all_gather_multigpu",
                           "Tensor[][] output_tensor_lists, Tensor[] input_tensor_list",
                           all_gather_multigpu);
  define_move<List, List>(define, "all_to_all",
                          "Tensor[] output_tensor_list, Tensor[] input_tensor_list", all_to_all);
  define_move<Tensor, Tensor, Sizes, Sizes>(
      define, "all_to_all_single",
      "Tensor output, Tensor input, int[]? output_split_sizes=None, int[]? input_split_sizes=None",
      all_to_all_single);

  define_reduction<Tensor>(define, "all_reduce", "Tensor tensor", all_reduce);
  define_reduction<List>(define, "all_reduce_coalesced", "Tensor[] tensors", all_reduce_coalesced);
  define_reduction<List>(define, "all_reduce_multigpu", "Tensor[] tensor_list",
                         all_reduce_multigpu);
  define_reduction<Tensor, List>(define, "reduce_scatter", "Tensor output, Tensor[] input_list",
                                 reduce_scatter);
  for (const char* name : {"reduce_scatter_tensor", "reduce_scatter_single"}) {
    define_reduction<Tensor, Tensor>(define, name, "Tensor output, Tensor input",
                                     reduce_scatter_tensor);
  }
  define_reduction<List, List>(define, "reduce_scatter_tensor_coalesced",
                               "Tensor[] outputs, Tensor[] inputs",
                               reduce_scatter_tensor_coalesced);
  define_reduction<List, Lists>(define, "reduce_scatter_multigpu",
                                "Tensor[] output_tensor_list, Tensor[][] input_tensor_lists",
                                reduce_scatter_multigpu);
}

void bind_rooted(const auto& define) {
  define(
      "broadcast(Tensor tensor, int? src=None, Group group=None, bool async_op=False, "
      "int? group_src=None, int timeout_ms=0) -> Work?",
      [](Tensor tensor, MaybeInt src, Handle group, bool async_op, MaybeInt group_src,
         Duration timeout) {
        const Rank root = Arguments("broadcast", group).root("src", src, group_src);
        return if_async(async_op, broadcast(tensor, root, {group, async_op, timeout}));
      });
  define(
      "share(Tensor? tensor, int? src=None, Group group=None, int? group_src=None, "
      "int timeout_ms=0) -> Tensor",
      [](const std::optional<at::Tensor>& tensor, MaybeInt src, Handle group, MaybeInt group_src,
         Duration timeout) {
        return share(tensor, Arguments("share", group).root("src", src, group_src),
                     {group, false, timeout});
      });
  define(
      "reduce(Tensor tensor, int? dst=None, str op='sum', Group group=None, bool async_op=False, "
      "int? group_dst=None, int timeout_ms=0) -> Work?",
      [](Tensor tensor, MaybeInt dst, Text op, Handle group, bool async_op, MaybeInt group_dst,
         Duration timeout) {
        const Arguments arguments("reduce", group);
        return if_async(async_op, reduce(tensor, arguments.root("dst", dst, group_dst),
                                         arguments.op(op), {group, async_op, timeout}));
      });
  define(
      "gather(Tensor tensor, Tensor[]? gather_list=None, int? dst=None, Group group=None, "
      "bool async_op=False, int? group_dst=None, int timeout_ms=0) -> Work?",
      [](Tensor tensor, List list, MaybeInt dst, Handle group, bool async_op, MaybeInt group_dst,
         Duration timeout) {
        const Rank root = Arguments("gather", group).root_or_first("dst", dst, group_dst);
        return if_async(async_op, gather(tensor, list, root, {group, async_op, timeout}));
      });
  define(
      "scatter(Tensor tensor, Tensor[]? scatter_list=None, int? src=None, Group group=None, "
      "bool async_op=False, int? group_src=None, int timeout_ms=0) -> Work?",
      [](Tensor tensor, List list, MaybeInt src, Handle group, bool async_op, MaybeInt group_src,
         Duration timeout) {
        const Rank root = Arguments("scatter", group).root_or_first("src", src, group_src);
        return if_async(async_op, scatter(tensor, list, root, {group, async_op, timeout}));
      });
  define(
      "broadcast_multigpu(Tensor[] tensor_list, int? src=None, Group group=None, "
      "bool async_op=False, int src_tensor=0, int? group_src=None, int timeout_ms=0) -> Work?",
      [](List tensors, MaybeInt src, Handle group, bool async_op, int64_t index, MaybeInt group_src,
         Duration timeout) {
        const Rank root = Arguments("broadcast_multigpu", group).root("src", src, group_src);
        return if_async(async_op,
                        broadcast_multigpu(tensors, root, index, {group, async_op, timeout}));
      });
  define(
      "reduce_multigpu(Tensor[] tensor_list, int? dst=None, str op='sum', Group group=None, "
      "bool async_op=False, int dst_tensor=0, int? group_dst=None, int timeout_ms=0) -> Work?",
      [](List tensors, MaybeInt dst, Text op, Handle group, bool async_op, int64_t index,
         MaybeInt group_dst, Duration timeout) {
        const Arguments arguments("reduce_multigpu", group);
        return if_async(async_op,
                        reduce_multigpu(tensors, arguments.root("dst", dst, group_dst),
                                        arguments.op(op), index, {group, async_op, timeout}));
      });
}

void bind_calls(const auto& define) {
  bind_messages(define);
  bind_unrooted(define);
  bind_rooted(define);
}

}  // namespace dist_c10d::bindings
