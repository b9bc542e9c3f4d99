// The collectives that map straight onto one primitive.
#include "calls/functional_call.h"

namespace dist_c10d {
namespace {

using at::Tensor;

/// The root has a tensor for each member, and the others have none.
void expect_list_at_root(const Call& call, int root, const Tensors& list, const Tensor& own) {
  if (call.rank() != root) {
    if (!list.empty())
      throw InvalidArgument("only the root, rank ", call.info().root, ", may pass a list");
    return;
  }
  call.expect_count("the root's list", list.size(), call.size());
  call.expect_elements("the root's own item of the list", list[root], own.numel());
}

Work meet(Call& call) {
  call.is_barrier();
  return call.run([](Stage& stage) { stage.barrier(); });
}

// Jobs for a list of tensors, or a whole one.
constexpr auto kGathers = [](Stage& stage, const auto& output, const auto& input) {
  stage.all_gather(stage.write(output), stage.read(input));
};
constexpr auto kReducesAndScatters = [](Stage& stage, const auto& output, const auto& input) {
  stage.reduce_scatter(stage.write(output), stage.read(input));
};
constexpr auto kSwaps = [](Stage& stage, const auto& output, const auto& input) {
  stage.all_to_all(stage.write(output), stage.read(input));
};

}  // namespace

const CallSpec& kBarrier =
    declare({"barrier", {kGroup, kAsync, {Arg::Other, "int[]? device_ids=None"}, kTimeout}},
            [](Given a) { return barrier(a.options()); });

Work barrier(const CallOptions& options) { return collective(kBarrier, options, meet); }

const CallSpec& kMonitoredBarrier =
    declare({.name = "monitored_barrier",
             .parameters = {kGroup, kTimeout, {Arg::Other, "bool wait_all_ranks=False"}},
             .result = "NoneType"},
            [](Given a) { return monitored_barrier(a.group(), a.timeout()); });

void monitored_barrier(const ProcessGroup& group, Duration timeout) {
  collective(kMonitoredBarrier, {.group = group, .timeout = timeout}, meet);
}

const CallSpec& kBroadcast =
    declare({.name = "broadcast",
             .parameters = {updates("tensor"), kSrc, kGroup, kAsync, kGroupSrc, kTimeout},
             .marks = Marks::Received},
            [](Given a) { return broadcast(a.output(), a.src(), a.options()); });

Work broadcast(const Tensor& tensor, Rank src, const CallOptions& options) {
  return collective(kBroadcast, options, [&](Call& call) {
    const int root = call.root(src);
    call.rank() == root ? call.reads_and_returns(tensor) : call.writes(tensor);
    const auto job = [](Stage& stage, const Tensor& tensor, int root) {
      stage.broadcast(stage.rank() == root ? stage.read(tensor) : stage.write(tensor), root);
    };
    return call.run(job, tensor, root);
  });
}

const CallSpec& kAllReduce =
    declare({"all_reduce", {updates("tensor"), kOp, kGroup, kAsync, kTimeout}},
            [](Given a) { return all_reduce(a.output(), a.op(), a.options()); });

Work all_reduce(const Tensor& tensor, ReduceOp op, const CallOptions& options) {
  return collective(kAllReduce, options, [&](Call& call) {
    if (tensor.defined() && tensor.is_sparse()) return all_reduce_sparse(call, tensor, op);
    call.writes(tensor);
    call.reduces_with(op);
    const auto job = [](Stage& stage, const Tensor& tensor) {
      const Block block = stage.update(tensor);
      stage.all_reduce(block, block);
    };
    return call.run(job, tensor);
  });
}

const CallSpec& kReduce =
    declare({"reduce", {updates("tensor"), kDst, kOp, kGroup, kAsync, kGroupDst, kTimeout}},
            [](Given a) { return reduce(a.output(), a.dst(), a.op(), a.options()); });

Work reduce(const Tensor& tensor, Rank dst, ReduceOp op, const CallOptions& options) {
  return collective(kReduce, options, [&](Call& call) {
    const int root = call.root(dst);
    call.rank() == root ? call.writes(tensor) : call.reads_and_returns(tensor);
    call.reduces_with(op);
    const auto job = [](Stage& stage, const Tensor& tensor, int root) {
      stage.reduce(stage.rank() == root ? stage.update(tensor) : stage.read(tensor), root);
    };
    return call.run(job, tensor, root);
  });
}

const CallSpec& kAllGather = declare(
    {.name = "all_gather",
     .parameters = {writes("tensor_list", Form::List), reads("tensor"), kGroup, kAsync, kTimeout},
     .marks = Marks::OwnSlot},
    [](Given a) { return all_gather(a.outputs(), a.input(), a.options()); });

Work all_gather(const Tensors& outputs, const Tensor& input, const CallOptions& options) {
  return collective(kAllGather, options, [&](Call& call) {
    call.reads(input);
    call.writes(outputs);
    call.expect_count("the list of outputs", outputs.size(), call.size());
    call.expect_elements("this rank's own output", outputs[call.rank()], input.numel());
    return call.run(kGathers, outputs, input);
  });
}

const CallSpec& kAllGatherIntoTensor = declare(
    {.name = "all_gather_into_tensor",
     .parameters = {writes("output_tensor"), reads("input_tensor"), kGroup, kAsync, kTimeout},
     .marks = Marks::OwnSlot,
     .alias = "all_gather_single"},
    [](Given a) { return all_gather_into_tensor(a.output(), a.input(), a.options()); });

Work all_gather_into_tensor(const Tensor& output, const Tensor& input, const CallOptions& options) {
  return collective(kAllGatherIntoTensor, options, [&](Call& call) {
    call.reads(input);
    call.writes(output);
    call.expect_whole(output, input);
    return call.run(kGathers, output, input);
  });
}

const CallSpec& kGather =
    declare({.name = "gather",
             .parameters = {reads("tensor"), writes("gather_list", Form::RootsList), kDst, kGroup,
                            kAsync, kGroupDst, kTimeout},
             .marks = Marks::OwnSlot},
            [](Given a) {
              return gather(a.input(), a.outputs(), a.dst_if_any().value_or(0), a.options());
            });

Work gather(const Tensor& input, const Tensors& outputs, Rank dst, const CallOptions& options) {
  return collective(kGather, options, [&](Call& call) {
    call.reads(input);
    call.writes(outputs);
    const int root = call.root(dst);
    expect_list_at_root(call, root, outputs, input);
    const auto job = [](Stage& stage, const Tensors& outputs, const Tensor& input, int root) {
      stage.gather(stage.write(outputs), stage.read(input), root);
    };
    return call.run(job, outputs, input, root);
  });
}

const CallSpec& kScatter =
    declare({.name = "scatter",
             .parameters = {writes("tensor"), reads("scatter_list", Form::RootsList), kSrc, kGroup,
                            kAsync, kGroupSrc, kTimeout},
             .marks = Marks::Received},
            [](Given a) {
              return scatter(a.output(), a.inputs(), a.src_if_any().value_or(0), a.options());
            });

Work scatter(const Tensor& output, const Tensors& inputs, Rank src, const CallOptions& options) {
  return collective(kScatter, options, [&](Call& call) {
    call.writes(output);
    call.reads(inputs);
    const int root = call.root(src);
    expect_list_at_root(call, root, inputs, output);
    const auto job = [](Stage& stage, const Tensor& output, const Tensors& inputs, int root) {
      stage.scatter(stage.write(output), stage.read(inputs), root);
    };
    return call.run(job, output, inputs, root);
  });
}

const CallSpec& kReduceScatter =
    declare({"reduce_scatter",
             {writes("output"), reads("input_list", Form::List), kOp, kGroup, kAsync, kTimeout}},
            [](Given a) { return reduce_scatter(a.output(), a.inputs(), a.op(), a.options()); });

Work reduce_scatter(const Tensor& output, const Tensors& inputs, ReduceOp op,
                    const CallOptions& options) {
  return collective(kReduceScatter, options, [&](Call& call) {
    call.writes(output);
    call.reads(inputs);
    call.reduces_with(op);
    call.expect_count("the list of inputs", inputs.size(), call.size());
    call.expect_elements("the output", output, inputs[call.rank()].numel());
    return call.run(kReducesAndScatters, output, inputs);
  });
}

const CallSpec& kReduceScatterTensor = declare(
    {.name = "reduce_scatter_tensor",
     .parameters = {writes("output"), reads("input"), kOp, kGroup, kAsync, kTimeout},
     .alias = "reduce_scatter_single"},
    [](Given a) { return reduce_scatter_tensor(a.output(), a.input(), a.op(), a.options()); });

Work reduce_scatter_tensor(const Tensor& output, const Tensor& input, ReduceOp op,
                           const CallOptions& options) {
  return collective(kReduceScatterTensor, options, [&](Call& call) {
    call.writes(output);
    call.reads(input);
    call.reduces_with(op);
    call.expect_whole(input, output);
    return call.run(kReducesAndScatters, output, input);
  });
}

const CallSpec& kAllToAll =
    declare({"all_to_all",
             {writes("output_tensor_list", Form::List), reads("input_tensor_list", Form::List),
              kGroup, kAsync, kTimeout}},
            [](Given a) { return all_to_all(a.outputs(), a.inputs(), a.options()); });

Work all_to_all(const Tensors& outputs, const Tensors& inputs, const CallOptions& options) {
  return collective(kAllToAll, options, [&](Call& call) {
    call.reads(inputs);
    call.writes(outputs);
    call.expect_count("the list of inputs", inputs.size(), call.size());
    call.expect_count("the list of outputs", outputs.size(), call.size());
    call.expect_elements("this rank's own output", outputs[call.rank()],
                         inputs[call.rank()].numel());
    return call.run(kSwaps, outputs, inputs);
  });
}

const CallSpec& kAllToAllSingle = declare(
    {"all_to_all_single",
     {writes("output"), reads("input"), kOutputSplits, kInputSplits, kGroup, kAsync, kTimeout}},
    [](Given a) {
      return all_to_all_single(a.output(), a.input(), a.sizes(Arg::JoinSizes),
                               a.sizes(Arg::SplitSizes), a.options());
    });

Work all_to_all_single(const Tensor& output, const Tensor& input,
                       const std::vector<int64_t>& output_splits,
                       const std::vector<int64_t>& input_splits, const CallOptions& options) {
  return collective(kAllToAllSingle, options, [&](Call& call) {
    call.reads(input);
    call.writes(output);
    if (output_splits.empty() && input_splits.empty() && input.dim() > 0 &&
        input.size(0) % call.size() == 0 && output.sizes() == input.sizes()) {
      return call.run(kSwaps, output, input);
    }
    const auto elements_for_each = [&](const Tensor& tensor, at::IntArrayRef splits,
                                       const char* what) {
      const int64_t rows = tensor.dim() == 0 ? 1 : tensor.size(0);
      c10::SymInt extent = rows;
      const Parts parts = divide_among({-1, call.size()}, extent, cut(0, splits).sizes, what);
      c10::SmallVector<int64_t, 8> counts(c10::asIntArrayRefUnchecked(parts));
      const int64_t row = rows == 0 ? 0 : tensor.numel() / rows;
      for (int64_t& count : counts) count *= row;
      return counts;
    };
    const auto sent = elements_for_each(input, input_splits, "input_split_sizes");
    const auto received = elements_for_each(output, output_splits, "output_split_sizes");
    if (sent[call.rank()] != received[call.rank()]) {
      throw InvalidArgument("this rank sends itself ", sent[call.rank()], " elements, but expects ",
                            received[call.rank()]);
    }
    const auto job = [](Stage& stage, const Tensor& output, const Tensor& input,
                        const auto& received, const auto& sent) {
      const size_t width = input.element_size();
      stage.all_to_all(Stage::split(stage.write(output), received, width),
                       Stage::split(stage.read(input), sent, width));
    };
    return call.run(job, output, input, received, sent);
  });
}

}  // namespace dist_c10d
