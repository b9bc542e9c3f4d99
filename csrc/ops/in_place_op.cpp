// `dist_c10d_graph::in_place`: any blocking in-place call. An op that is kept in order may write no
// argument, so this one returns new values for its first `written` tensors, which the graph copies.
#include <torch/csrc/autograd/functions/utils.h>

#include "calls/autograd_nodes.h"
#include "calls/call.h"
#include "dist_c10d/embedding.h"
#include "ops/graph_op.h"

namespace dist_c10d {
namespace {

const DeclaredCall& in_place_named(std::string_view name) {
  for (const DeclaredCall& call : declared_calls()) {
    if ((call.kind == CallKind::InPlace || call.kind == CallKind::Step) && call.name == name)
      return call;
  }
  throw InvalidArgument("there is no in-place call ", quote(name));
}

/// A graph holds the tensors of each parameter as one flat list.
c10::IValue in_form(Form form, const Tensors& flat, size_t others, const ProcessGroup& group) {
  if (form == Form::Tensor) return flat.at(0);
  if (form == Form::List || form == Form::RootsList) return flat;
  std::vector<Tensors> lists(
      std::max<size_t>(form == Form::ListPerMember ? group.size() : others, 1));
  for (size_t i = 0; i < flat.size(); ++i) lists[i * lists.size() / flat.size()].push_back(flat[i]);
  return lists;
}

c10::IValue sizes_or_none(at::OptionalSymIntArrayRef sizes) {
  return sizes ? c10::IValue(c10::asIntArrayRefUnchecked(*sizes)) : c10::IValue();
}

Tensors fresh_outputs(at::TensorList tensors, int64_t written, bool with_values) {
  Tensors outputs;
  for (const at::Tensor& old : tensors.slice(0, written))
    outputs.push_back(with_values ? old.clone(at::MemoryFormat::Contiguous)
                                  : old.new_empty_symint(old.sym_sizes()));
  return outputs;
}

/// torch cannot read back a graph in which an op returns an empty list.
Tensors never_empty(Tensors outputs, const at::Tensor& like) {
  if (outputs.empty()) outputs.push_back(like.new_empty({0}));
  return outputs;
}

/// `grad_mode` says that the graph was compiled with it on, for a call that moves one way. It
/// cannot mark what it receives, so it raises instead.
Tensors in_place(std::string_view group, int64_t rank, int64_t size, std::string_view name,
                 at::TensorList tensors, int64_t written, std::string_view op, MaybeInt src,
                 MaybeInt group_src, MaybeInt dst, MaybeInt group_dst, c10::SymInt number,
                 at::OptionalSymIntArrayRef output_splits, at::OptionalSymIntArrayRef input_splits,
                 int64_t timeout_ms, int64_t shard_set, bool grad_mode) {
  return with_handle(group, rank, size, shard_set, [&](const ProcessGroup& handle) {
    const DeclaredCall& call = in_place_named(name);
    const Tensors inputs = tensors.slice(written).vec();
    Tensors outputs;
    const auto argument = [&](const Parameter& parameter) -> c10::IValue {
      switch (parameter.role) {
        case Arg::Output:
          if (parameter.is_updated) wait_for_collectives(handle, tensors.at(0));
          outputs = fresh_outputs(tensors, written, parameter.is_updated);
          return in_form(parameter.form, outputs, inputs.size(), handle);
        case Arg::Input: return in_form(parameter.form, inputs, written, handle);
        case Arg::Op: return op;
        case Arg::Src: return src;
        case Arg::GroupSrc: return group_src;
        case Arg::Dst: return dst;
        case Arg::GroupDst: return group_dst;
        case Arg::Number: return number.expect_int();
        case Arg::SplitSizes: return sizes_or_none(input_splits);
        case Arg::JoinSizes: return sizes_or_none(output_splits);
        case Arg::Group: return bindings::to_value(handle);
        case Arg::Async: return false;
        case Arg::Timeout: return timeout_ms;
        default: return {};
      }
    };
    const auto attempt = [&] {
      c10::SmallVector<c10::IValue, 10> arguments;
      for (const Parameter& parameter : call.parameters) arguments.push_back(argument(parameter));
      const c10::AutoGradMode as_compiled(c10::GradMode::is_enabled() || grad_mode);
      const c10::IValue result = call.run(arguments.data());
      // One more output asks for the number that the call returns, such as a sender's rank.
      if (result.isInt() && outputs.size() > 1) outputs.back().fill_(result.toInt());
    };
    call.is_collective ? embedding::keep_place(call.name, handle, std::ref(attempt)) : attempt();
    if (grad_mode && std::ranges::any_of(outputs, &at::Tensor::requires_grad)) {
      throw InvalidArgument(
          "a compiled ", name, " got a tensor that requires grad on its sender, and ",
          "sends no gradient back. Use the functional form, in dist_c10d.functional, ",
          "or send tensor.detach()");
    }
    return never_empty(std::move(outputs), tensors.at(0));
  });
}

/// The backward pass of an in-place call. It takes the gradients of the call's outputs, and returns
/// a zero, on which the gradients of the call's inputs depend.
at::Tensor check_gradients(std::string_view group, int64_t rank, int64_t size,
                           std::string_view name, at::TensorList gradients) {
  if (is_symbolic(gradients.at(0))) return gradients[0].new_empty({});
  return with_handle(group, rank, size, /*shard_set=*/0, [&](const ProcessGroup& handle) {
    if (in_place_named(name).marks == Marks::OwnSlot) {
      const auto [own, part] = own_slot(gradients.size(), {handle.rank(), handle.size()});
      check_is_not_cut(name, gradients.at(own), part);
    } else {
      for (const at::Tensor& gradient : gradients) check_is_not_cut(name, gradient);
    }
    return gradients[0].new_zeros({});
  });
}

/// What `mark_cut` is to real tensors. It puts its check in the graph of the backward pass.
class SymbolicMark final : public torch::autograd::Node {
 public:
  SymbolicMark(const char* call, ProcessGroup group, const Tensors& sources)
      : Node(torch::autograd::collect_next_edges(sources)), call_(call), group_(std::move(group)) {
    for (const at::Tensor& source : sources) shapes_.push_back(source.sym_sizes().vec());
  }

 private:
  Tensors apply(Tensors&& gradients) override {
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (!gradients[i].defined()) gradients[i] = input_metadata(i).zeros_like();
    }
    static const auto check = find_op<check_gradients>("check_gradients");
    const at::Tensor zero =
        check.call(group_.name(), group_.expected_rank(), group_.expected_size(), call_, gradients);
    return c10::fmap(shapes_, [&](const auto& shape) { return zero.expand_symint(shape); });
  }

  const char* call_;
  ProcessGroup group_;
  std::vector<std::vector<c10::SymInt>> shapes_;
};

// These two need few of the arguments, so they take them boxed.
enum Position : uint8_t { GroupName, ExpectedRank, ExpectedSize, Name, TensorList, Written };

void shapes_only(const c10::OperatorHandle& /*op*/, c10::Stack* stack) {
  const Tensors tensors = stack->at(TensorList).toTensorVector();
  Tensors outputs = fresh_outputs(tensors, stack->at(Written).toInt(), /*with_values=*/false);
  *stack = {never_empty(std::move(outputs), tensors.at(0))};
}

void under_autograd(const c10::OperatorHandle& op, c10::Stack* stack) {
  const Tensors tensors = stack->at(TensorList).toTensorVector();
  const DeclaredCall& call = in_place_named(stack->at(Name).toStringRef());
  const ProcessGroup group(stack->at(GroupName).toStringRef(), stack->at(ExpectedRank).toInt(),
                           stack->at(ExpectedSize).toInt());
  const int64_t written = stack->at(Written).toInt();
  try {
    std::ranges::for_each(at::TensorList(tensors).slice(0, written), check_has_no_derivative);
  } catch (const Error& error) {
    if (!call.is_collective || is_symbolic(tensors[0])) throw;
    embedding::refuse_collective(call.name, group.name(), error);
  }
  Tensors sources;
  if (written != 0 && is_symbolic(tensors[0]) && call.marks != Marks::Received)
    std::copy_if(tensors.begin() + written, tensors.end(), std::back_inserter(sources),
                 needs_gradient);
  const NodePointer mark =
      sources.empty() ? NodePointer() : make_node<SymbolicMark>(call.name, group, sources);
  const at::AutoDispatchBelowADInplaceOrView unseen_by_autograd;
  op.callBoxed(stack);
  if (mark) torch::autograd::set_history(stack->at(0).toTensorVector(), mark);
}

TORCH_LIBRARY_FRAGMENT(dist_c10d_graph, library) {
  using torch::CppFunction;
  define_op<in_place>(library, "in_place",
                      {"group", "rank", "size", "name", "tensors", "written", "op", "src",
                       "group_src", "dst", "group_dst", "number", "output_splits", "input_splits",
                       "timeout_ms", "shard_set", "grad_mode"},
                      {0, false});
  library.impl("in_place", torch::dispatch(c10::DispatchKey::Meta,
                                           CppFunction::makeFromBoxedFunction<shapes_only>()));
  library.impl("in_place", torch::dispatch(c10::DispatchKey::Autograd,
                                           CppFunction::makeFromBoxedFunction<under_autograd>()));
  define_op<check_gradients>(library, "check_gradients",
                             {"group", "rank", "size", "name", "gradients"});
  library.impl("check_gradients", torch::dispatch(c10::DispatchKey::Meta, check_gradients));
}

}  // namespace
}  // namespace dist_c10d
