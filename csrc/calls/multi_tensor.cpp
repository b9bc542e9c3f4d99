// Calls in which each member brings several participants. A member first combines its own tensors,
// on the CPU, so that these send no more than the plain calls do.
#include <ATen/ATen.h>

#include "backend/cpu/reduce.h"
#include "calls/call.h"
#include "calls/packing.h"

namespace dist_c10d {
namespace {

void expect_alike(Call& call, const Tensors& tensors, int64_t chosen = 0) {
  call.allow_mixed_devices();
  if (tensors.empty()) throw InvalidArgument("the list of tensors is empty");
  if (chosen < 0 || chosen >= std::ssize(tensors)) {
    throw InvalidArgument("there is no tensor ", chosen, " in a list of ", tensors.size());
  }
  for (const at::Tensor& tensor : tensors)
    call.expect_elements("a tensor of the list", tensor, tensors[0].numel());
}

void divide(Stage& stage, const at::Tensor& total, int divisor) {
  if (!at::isIntegralType(total.scalar_type(), /*includeBool=*/false)) {
    (total.is_complex() ? at::view_as_real(total) : total).div_(divisor);
    return;
  }
  // ATen cannot divide the wider unsigned types.
  stage.synchronize();
  Staging on_cpu(/*on_cpu=*/true);
  const Bytes sums = on_cpu.update(total).bytes;
  conclude(sums, sums, divisor, total.scalar_type(), ReduceOp::Avg);
  on_cpu.commit();
}

/// This member's contribution to a reduction over all participants.
class Partial {
 public:
  /// `operands` has one packed matrix for each of this member's participants.
  Partial(Stage& stage, const Tensors& operands)
      : stage_(stage),
        count_(std::ssize(operands)),
        dtype_(operands[0].scalar_type()),
        is_average_(stage.op() == ReduceOp::Avg) {
    stage.agree_on({count_}, dtype_);
    if (is_average_) stage.set_op(ReduceOp::Sum);
    // Narrow floats stay wide until the end, so that they round once.
    const at::ScalarType wide = dtype_ == at::kComplexHalf ? at::kComplexFloat
                                : at::isFloatingType(dtype_) && at::elementSize(dtype_) < 4
                                    ? at::kFloat
                                    : dtype_;
    stage.synchronize();
    Staging on_cpu(/*on_cpu=*/true);
    std::vector<const std::byte*> data;
    for (const at::Tensor& operand : operands)
      data.push_back(on_cpu.read(on_cpu.keep(operand.to(wide))).bytes.data());
    const at::Tensor total = at::empty(operands[0].sizes(), wide);
    reduce_in_order(data, on_cpu.write(total).bytes, wide, stage.op());
    values_ = &stage.keep(total.to(operands[0].device()));
  }

  const at::Tensor& values() const { return *values_; }

  /// Turns the reduction of all members' values into the call's result, after the primitives so
  /// far.
  at::Tensor finish(const at::Tensor& total) const {
    const at::Tensor result = total.scalar_type() == dtype_ ? total : at::empty_like(total, dtype_);
    stage_.then(
        [&stage = stage_, total, result, divisor = is_average_ ? count_ * stage_.size() : 1] {
          if (divisor != 1) divide(stage, total, static_cast<int>(divisor));
          result.copy_(total);
        });
    return result;
  }

 private:
  Stage& stage_;
  int64_t count_;
  at::ScalarType dtype_;
  bool is_average_;
  const at::Tensor* values_;
};

Tensors pack_each(Stage& stage, const auto& participants) {
  return c10::fmap(participants, [&](const auto& each) { return pack(stage, each); });
}

}  // namespace

const CallSpec& kBroadcastMultigpu = declare(
    {.name = "broadcast_multigpu",
     .parameters = {updates("tensor_list", Form::List),
                    kSrc,
                    kGroup,
                    kAsync,
                    {Arg::Number, "int src_tensor=0"},
                    kGroupSrc,
                    kTimeout},
     .marks = Marks::Received},
    [](Given a) { return broadcast_multigpu(a.outputs(), a.src(), a.number(), a.options()); });

Work broadcast_multigpu(const Tensors& tensors, Rank src, int64_t src_tensor,
                        const CallOptions& options) {
  if (tensors.size() == 1 && src_tensor == 0) return broadcast(tensors[0], src, options);
  return collective(kBroadcastMultigpu, options, [&](Call& call) {
    expect_alike(call, tensors, src_tensor);
    const int root = call.root(src);
    for (int64_t i = 0; i < std::ssize(tensors); ++i) {
      const bool is_source = call.rank() == root && i == src_tensor;
      is_source ? call.reads_and_returns(tensors[i]) : call.writes(tensors[i]);
    }
    const auto job = [](Stage& stage, const Tensors& tensors, int root, int64_t src_tensor) {
      const at::Tensor& packed = pack(stage, tensors[src_tensor]);
      stage.broadcast(stage.write(packed), root);
      for (int64_t i = 0; i < std::ssize(tensors); ++i) {
        if (stage.rank() != root || i != src_tensor) unpack(stage, packed, tensors[i]);
      }
    };
    return call.run(job, tensors, root, src_tensor);
  });
}

const CallSpec& kAllReduceMultigpu = declare(
    {"all_reduce_multigpu", {updates("tensor_list", Form::List), kOp, kGroup, kAsync, kTimeout}},
    [](Given a) { return all_reduce_multigpu(a.outputs(), a.op(), a.options()); });

Work all_reduce_multigpu(const Tensors& tensors, ReduceOp op, const CallOptions& options) {
  if (tensors.size() == 1) return all_reduce(tensors[0], op, options);
  return collective(kAllReduceMultigpu, options, [&](Call& call) {
    expect_alike(call, tensors);
    call.writes(tensors);
    call.reduces_with(op);
    call.reads_on_cpu();
    const auto job = [](Stage& stage, const Tensors& tensors) {
      const Partial partial(stage, pack_each(stage, tensors));
      stage.all_reduce(stage.write(partial.values()), stage.read(partial.values()));
      const at::Tensor result = partial.finish(partial.values());
      for (const at::Tensor& tensor : tensors) unpack(stage, result, tensor);
    };
    return call.run(job, tensors);
  });
}

const CallSpec& kReduceMultigpu = declare(
    {"reduce_multigpu",
     {updates("tensor_list", Form::List),
      kDst,
      kOp,
      kGroup,
      kAsync,
      {Arg::Number, "int dst_tensor=0"},
      kGroupDst,
      kTimeout}},
    [](Given a) { return reduce_multigpu(a.outputs(), a.dst(), a.op(), a.number(), a.options()); });

Work reduce_multigpu(const Tensors& tensors, Rank dst, ReduceOp op, int64_t dst_tensor,
                     const CallOptions& options) {
  if (tensors.size() == 1 && dst_tensor == 0) return reduce(tensors[0], dst, op, options);
  return collective(kReduceMultigpu, options, [&](Call& call) {
    expect_alike(call, tensors, dst_tensor);
    const int root = call.root(dst);
    for (int64_t i = 0; i < std::ssize(tensors); ++i) {
      const bool is_destination = call.rank() == root && i == dst_tensor;
      is_destination ? call.writes(tensors[i]) : call.reads_and_returns(tensors[i]);
    }
    call.reduces_with(op);
    call.reads_on_cpu();
    const auto job = [](Stage& stage, const Tensors& tensors, int root, int64_t dst_tensor) {
      const Partial partial(stage, pack_each(stage, tensors));
      stage.reduce(stage.write(partial.values()), root);
      if (stage.rank() == root)
        unpack(stage, partial.finish(partial.values()), tensors[dst_tensor]);
    };
    return call.run(job, tensors, root, dst_tensor);
  });
}

const CallSpec& kAllGatherMultigpu =
    declare({"all_gather_multigpu",
             {writes("output_tensor_lists", Form::ListPerTensor),
              reads("input_tensor_list", Form::List), kGroup, kAsync, kTimeout}},
            [](Given a) { return all_gather_multigpu(a.output_lists(), a.inputs(), a.options()); });

Work all_gather_multigpu(const std::vector<Tensors>& output_lists, const Tensors& inputs,
                         const CallOptions& options) {
  if (inputs.size() == 1 && output_lists.size() == 1)
    return all_gather(output_lists[0], inputs[0], options);
  return collective(kAllGatherMultigpu, options, [&](Call& call) {
    expect_alike(call, inputs);
    call.reads(inputs);
    call.expect_count("the list of output lists", output_lists.size(), inputs.size());
    for (const Tensors& outputs : output_lists) {
      call.writes(outputs);
      call.expect_count("a list of outputs", outputs.size(), inputs.size() * call.size());
      for (const at::Tensor& output : outputs)
        call.expect_elements("an output", output, inputs[0].numel());
    }
    const auto job = [](Stage& stage, const std::vector<Tensors>& output_lists,
                        const Tensors& inputs) {
      stage.agree_on({std::ssize(inputs)}, inputs[0].scalar_type());
      const at::Tensor all = gather_packed(stage, inputs).flatten().unsqueeze(0);
      for (const Tensors& outputs : output_lists) unpack(stage, all, outputs);
    };
    return call.run(job, output_lists, inputs);
  });
}

const CallSpec& kReduceScatterMultigpu =
    declare({"reduce_scatter_multigpu",
             {writes("output_tensor_list", Form::List),
              reads("input_tensor_lists", Form::ListPerTensor), kOp, kGroup, kAsync, kTimeout}},
            [](Given a) {
              return reduce_scatter_multigpu(a.outputs(), a.input_lists(), a.op(), a.options());
            });

Work reduce_scatter_multigpu(const Tensors& outputs, const std::vector<Tensors>& input_lists,
                             ReduceOp op, const CallOptions& options) {
  if (outputs.size() == 1 && input_lists.size() == 1)
    return reduce_scatter(outputs[0], input_lists[0], op, options);
  return collective(kReduceScatterMultigpu, options, [&](Call& call) {
    expect_alike(call, outputs);
    call.writes(outputs);
    call.expect_count("the list of input lists", input_lists.size(), outputs.size());
    for (const Tensors& inputs : input_lists) {
      call.reads(inputs);
      call.expect_count("a list of inputs", inputs.size(), outputs.size() * call.size());
      for (const at::Tensor& input : inputs)
        call.expect_elements("an input", input, outputs[0].numel());
    }
    call.reduces_with(op);
    call.reads_on_cpu();
    const auto job = [](Stage& stage, const Tensors& outputs,
                        const std::vector<Tensors>& input_lists) {
      const Partial partial(stage, pack_each(stage, input_lists));
      const at::Tensor& own =
          stage.scratch(partial.values(), {1, partial.values().numel() / stage.size()});
      stage.reduce_scatter(stage.write(own), stage.read(partial.values()));
      unpack(stage, partial.finish(own), outputs);
    };
    return call.run(job, outputs, input_lists);
  });
}

}  // namespace dist_c10d
