// The collectives that map straight onto one primitive.
#include "calls/call.h"
#include "calls/sparse.h"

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

}  // namespace

Work barrier(const CallOptions& options) { return collective("barrier", options, meet); }

void monitored_barrier(const ProcessGroup& group, Duration timeout) {
  collective("monitored_barrier", {.group = group, .timeout = timeout}, meet);
}

Work broadcast(const Tensor& tensor, Rank src, const CallOptions& options) {
  return collective("broadcast", options, [&](Call& call) {
    const int root = call.root(src);
    call.rank() == root ? call.reads_and_returns(tensor) : call.writes(tensor);
    call.moves_one_way();
    const auto job = [](Stage& stage, const Tensor& tensor, int root) {
      stage.broadcast(stage.rank() == root ? stage.read(tensor) : stage.write(tensor), root);
    };
    return call.run(job, tensor, root);
  });
}

Work all_reduce(const Tensor& tensor, ReduceOp op, const CallOptions& options) {
  return collective("all_reduce", options, [&](Call& call) {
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

Work reduce(const Tensor& tensor, Rank dst, ReduceOp op, const CallOptions& options) {
  return collective("reduce", options, [&](Call& call) {
    const int root = call.root(dst);
    call.rank() == root ? call.writes(tensor) : call.reads_and_returns(tensor);
    call.reduces_with(op);
    const auto job = [](Stage& stage, const Tensor& tensor, int root) {
      stage.reduce(stage.rank() == root ? stage.update(tensor) : stage.read(tensor), root);
    };
    return call.run(job, tensor, root);
  });
}

Work all_gather(const Tensors& outputs, const Tensor& input, const CallOptions& options) {
  return collective("all_gather", options, [&](Call& call) {
    call.reads(input);
    call.writes(outputs);
    call.expect_count("the list of outputs", outputs.size(), call.size());
    call.expect_elements("this rank's own output", outputs[call.rank()], input.numel());
    call.gathers_own_into(outputs[call.rank()]);
    const auto job = [](Stage& stage, const Tensors& outputs, const Tensor& input) {
      stage.all_gather(stage.write(outputs), stage.read(input));
    };
    return call.run(job, outputs, input);
  });
}

Work all_gather_into_tensor(const Tensor& output, const Tensor& input, const CallOptions& options) {
  return collective("all_gather_into_tensor", options, [&](Call& call) {
    call.reads(input);
    call.writes(output);
    call.expect_whole(output, input);
    call.gathers_own_into(output, {call.rank(), call.size()});
    const auto job = [](Stage& stage, const Tensor& output, const Tensor& input) {
      stage.all_gather(stage.write(output), stage.read(input));
    };
    return call.run(job, output, input);
  });
}

Work gather(const Tensor& input, const Tensors& outputs, Rank dst, const CallOptions& options) {
  return collective("gather", options, [&](Call& call) {
    call.reads(input);
    call.writes(outputs);
    const int root = call.root(dst);
    expect_list_at_root(call, root, outputs, input);
    if (call.rank() == root) call.gathers_own_into(outputs[root]);
    const auto job = [](Stage& stage, const Tensors& outputs, const Tensor& input, int root) {
      stage.gather(stage.write(outputs), stage.read(input), root);
    };
    return call.run(job, outputs, input, root);
  });
}

Work scatter(const Tensor& output, const Tensors& inputs, Rank src, const CallOptions& options) {
  return collective("scatter", options, [&](Call& call) {
    call.writes(output);
    call.reads(inputs);
    const int root = call.root(src);
    expect_list_at_root(call, root, inputs, output);
    call.moves_one_way();
    const auto job = [](Stage& stage, const Tensor& output, const Tensors& inputs, int root) {
      stage.scatter(stage.write(output), stage.read(inputs), root);
    };
    return call.run(job, output, inputs, root);
  });
}

Work reduce_scatter(const Tensor& output, const Tensors& inputs, ReduceOp op,
                    const CallOptions& options) {
  return collective("reduce_scatter", options, [&](Call& call) {
    call.writes(output);
    call.reads(inputs);
    call.reduces_with(op);
    call.expect_count("the list of inputs", inputs.size(), call.size());
    call.expect_elements("the output", output, inputs[call.rank()].numel());
    const auto job = [](Stage& stage, const Tensor& output, const Tensors& inputs) {
      stage.reduce_scatter(stage.write(output), stage.read(inputs));
    };
    return call.run(job, output, inputs);
  });
}

Work reduce_scatter_tensor(const Tensor& output, const Tensor& input, ReduceOp op,
                           const CallOptions& options) {
  return collective("reduce_scatter_tensor", options, [&](Call& call) {
    call.writes(output);
    call.reads(input);
    call.reduces_with(op);
    call.expect_whole(input, output);
    const auto job = [](Stage& stage, const Tensor& output, const Tensor& input) {
      stage.reduce_scatter(stage.write(output), stage.read(input));
    };
    return call.run(job, output, input);
  });
}

Work all_to_all(const Tensors& outputs, const Tensors& inputs, const CallOptions& options) {
  return collective("all_to_all", options, [&](Call& call) {
    call.reads(inputs);
    call.writes(outputs);
    call.expect_count("the list of inputs", inputs.size(), call.size());
    call.expect_count("the list of outputs", outputs.size(), call.size());
    call.expect_elements("this rank's own output", outputs[call.rank()],
                         inputs[call.rank()].numel());
    const auto job = [](Stage& stage, const Tensors& outputs, const Tensors& inputs) {
      stage.all_to_all(stage.write(outputs), stage.read(inputs));
    };
    return call.run(job, outputs, inputs);
  });
}

Work all_to_all_single(const Tensor& output, const Tensor& input,
                       const std::vector<int64_t>& output_splits,
                       const std::vector<int64_t>& input_splits, const CallOptions& options) {
  return collective("all_to_all_single", options, [&](Call& call) {
    call.reads(input);
    call.writes(output);
    if (output_splits.empty() && input_splits.empty() && input.dim() > 0 &&
        input.size(0) % call.size() == 0 && output.sizes() == input.sizes()) {
      const auto job = [](Stage& stage, const Tensor& output, const Tensor& input) {
        stage.all_to_all(stage.write(output), stage.read(input));
      };
      return call.run(job, output, input);
    }
    const auto elements_for_each = [&](const Tensor& tensor, at::IntArrayRef splits,
                                       const char* what) {
      const int64_t rows = tensor.dim() == 0 ? 1 : tensor.size(0);
      auto counts = call.parts_of(rows, splits, what);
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
