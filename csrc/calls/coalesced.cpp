// Many independent calls as one. Unless the backend can coalesce them where they lie, the tensors
// of each dtype are packed, and travel together.
#include <algorithm>

#include "calls/call.h"
#include "calls/overlap.h"
#include "calls/packing.h"

namespace dist_c10d {
namespace {

/// In order of appearance. Makes the members agree on every tensor, so that a mismatch in any of
/// them shows in the first primitive, before anything is written.
std::vector<at::ScalarType> agreed_dtypes(Stage& stage, const Tensors& tensors) {
  std::vector<at::ScalarType> dtypes;
  for (const at::Tensor& tensor : tensors) {
    stage.agree_on(tensor);
    if (std::ranges::count(dtypes, tensor.scalar_type()) == 0)
      dtypes.push_back(tensor.scalar_type());
  }
  return dtypes;
}

Tensors only(at::ScalarType dtype, Tensors tensors) {
  std::erase_if(tensors, [&](const at::Tensor& tensor) { return tensor.scalar_type() != dtype; });
  return tensors;
}

/// Runs `primitive(output, input)` for each pair, as one call of a backend that coalesces.
template <class Primitive>
void run_pairs(Stage& stage, const Tensors& outputs, const Tensors& inputs, Primitive primitive) {
  for (const at::Tensor& input : inputs) stage.agree_on(input);
  const auto all = c10::fmap(outputs, [](const at::Tensor& output) { return &output; });
  const Spans written(all);
  stage.together([&] {
    for (size_t i = 0; i < inputs.size(); ++i) {
      // The primitive sees to an overlap with its own output.
      const bool needs_copy =
          written.count_meeting(inputs[i]) > Spans(all[i]).count_meeting(inputs[i]);
      primitive(stage.write(outputs[i]),
                stage.read(needs_copy ? stage.keep(inputs[i].detach().clone()) : inputs[i]));
    }
  });
}

void expect_some(Call& call, const Tensors& tensors) {
  if (tensors.empty()) throw InvalidArgument("the list of tensors is empty");
  call.allow_mixed_dtypes();
}

void expect_pairs(const Call& call, const Tensors& outputs, const Tensors& inputs) {
  call.expect_count("a list of outputs", outputs.size(), inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (outputs[i].scalar_type() != inputs[i].scalar_type()) {
      throw InvalidArgument("output ", i, " is ", outputs[i].scalar_type(), ", but its input is ",
                            inputs[i].scalar_type());
    }
  }
}

}  // namespace

const CallSpec& kAllReduceCoalesced = declare(
    {"all_reduce_coalesced", {updates("tensors", Form::List), kOp, kGroup, kAsync, kTimeout}},
    [](Given a) { return all_reduce_coalesced(a.outputs(), a.op(), a.options()); });

Work all_reduce_coalesced(const Tensors& tensors, ReduceOp op, const CallOptions& options) {
  return collective(kAllReduceCoalesced, options, [&](Call& call) {
    expect_some(call, tensors);
    call.writes(tensors);
    call.reduces_with(op);
    const auto job = [](Stage& stage, const Tensors& tensors) {
      const auto dtypes = agreed_dtypes(stage, tensors);
      if (stage.coalesces()) {
        return stage.together([&] {
          for (const at::Tensor& tensor : tensors) {
            const Block block = stage.update(tensor);
            stage.all_reduce(block, block);
          }
        });
      }
      for (const at::ScalarType dtype : dtypes) {
        const Tensors batch = only(dtype, tensors);
        const at::Tensor& packed = pack(stage, batch);
        stage.all_reduce(stage.write(packed), stage.read(packed));
        unpack(stage, packed, batch);
      }
    };
    return call.run(job, tensors);
  });
}

const CallSpec& kAllGatherCoalesced = declare(
    {"all_gather_coalesced",
     {writes("output_tensor_lists", Form::ListPerMember), reads("input_tensor_list", Form::List),
      kGroup, kAsync, kTimeout}},
    [](Given a) { return all_gather_coalesced(a.output_lists(), a.inputs(), a.options()); });

Work all_gather_coalesced(const std::vector<Tensors>& output_lists, const Tensors& inputs,
                          const CallOptions& options) {
  return collective(kAllGatherCoalesced, options, [&](Call& call) {
    expect_some(call, inputs);
    call.reads(inputs);
    call.expect_count("the list of output lists", output_lists.size(), call.size());
    for (const Tensors& outputs : output_lists) {
      call.writes(outputs);
      expect_pairs(call, outputs, inputs);
      for (size_t i = 0; i < inputs.size(); ++i)
        call.expect_elements("an output", outputs[i], inputs[i].numel());
    }
    const auto job = [](Stage& stage, const std::vector<Tensors>& output_lists,
                        const Tensors& inputs) {
      for (const at::ScalarType dtype : agreed_dtypes(stage, inputs)) {
        const at::Tensor& all = gather_packed(stage, only(dtype, inputs));
        for (int member = 0; member < stage.size(); ++member) {
          unpack(stage, all.narrow(0, member, 1), only(dtype, output_lists[member]));
        }
      }
    };
    return call.run(job, output_lists, inputs);
  });
}

const CallSpec& kAllGatherIntoTensorCoalesced = declare(
    {"all_gather_into_tensor_coalesced",
     {writes("output_tensors", Form::List), reads("input_tensors", Form::List), kGroup, kAsync,
      kTimeout}},
    [](Given a) { return all_gather_into_tensor_coalesced(a.outputs(), a.inputs(), a.options()); });

Work all_gather_into_tensor_coalesced(const Tensors& outputs, const Tensors& inputs,
                                      const CallOptions& options) {
  return collective(kAllGatherIntoTensorCoalesced, options, [&](Call& call) {
    expect_some(call, inputs);
    call.reads(inputs);
    call.writes(outputs);
    expect_pairs(call, outputs, inputs);
    for (size_t i = 0; i < inputs.size(); ++i) call.expect_whole(outputs[i], inputs[i]);
    const auto job = [](Stage& stage, const Tensors& outputs, const Tensors& inputs) {
      if (stage.coalesces()) {
        return run_pairs(stage, outputs, inputs,
                         [&](Block all, Block own) { stage.all_gather(all, own); });
      }
      for (const at::ScalarType dtype : agreed_dtypes(stage, inputs)) {
        unpack(stage, gather_packed(stage, only(dtype, inputs)), only(dtype, outputs));
      }
    };
    return call.run(job, outputs, inputs);
  });
}

const CallSpec& kReduceScatterTensorCoalesced = declare(
    {"reduce_scatter_tensor_coalesced",
     {writes("outputs", Form::List), reads("inputs", Form::List), kOp, kGroup, kAsync, kTimeout}},
    [](Given a) {
      return reduce_scatter_tensor_coalesced(a.outputs(), a.inputs(), a.op(), a.options());
    });

Work reduce_scatter_tensor_coalesced(const Tensors& outputs, const Tensors& inputs, ReduceOp op,
                                     const CallOptions& options) {
  return collective(kReduceScatterTensorCoalesced, options, [&](Call& call) {
    expect_some(call, inputs);
    call.reads(inputs);
    call.writes(outputs);
    call.reduces_with(op);
    expect_pairs(call, outputs, inputs);
    for (size_t i = 0; i < inputs.size(); ++i) call.expect_whole(inputs[i], outputs[i]);
    const auto job = [](Stage& stage, const Tensors& outputs, const Tensors& inputs) {
      if (stage.coalesces()) {
        return run_pairs(stage, outputs, inputs,
                         [&](Block own, Block all) { stage.reduce_scatter(own, all); });
      }
      for (const at::ScalarType dtype : agreed_dtypes(stage, outputs)) {
        const at::Tensor& all = pack(stage, only(dtype, inputs), stage.size());
        const at::Tensor& own = stage.scratch(all, {1, all.size(1)});
        stage.reduce_scatter(stage.write(own), stage.read(all));
        unpack(stage, own, only(dtype, outputs));
      }
    };
    return call.run(job, outputs, inputs);
  });
}

}  // namespace dist_c10d
