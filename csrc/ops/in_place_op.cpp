// `dist_c10d_graph::in_place`: any blocking in-place call. An op that is kept in order may write no
// argument, so this one returns new values for its first `written` tensors, which the graph copies.
#include <ATen/ATen.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <map>

#include "base/text.h"
#include "calls/autograd_nodes.h"
#include "calls/call.h"
#include "calls/exchange_counts.h"
#include "dist_c10d/embedding.h"
#include "dist_c10d/messages.h"
#include "ops/define.h"

namespace dist_c10d {
namespace {

using embedding::either_rank;
using embedding::one_rank;

/// The arguments of any call.
struct Given {
  Tensors outputs;
  Tensors inputs;
  const ProcessGroup& group;
  Duration timeout;
  std::string_view op_name;
  MaybeInt global_src, group_src, global_dst, group_dst;
  /// A message's tag, which of several tensors is the root's, or an exchange's number of rows.
  int64_t number;
  std::vector<int64_t> output_splits, input_splits;

  const at::Tensor& output() const { return outputs.at(0); }
  const at::Tensor& input() const { return inputs.at(0); }
  ReduceOp op() const { return parse_reduce_op(op_name); }
  Rank src() const { return one_rank("src", global_src, group_src); }
  Rank dst() const { return one_rank("dst", global_dst, group_dst); }
  MessageOptions message() const { return {group, number, timeout}; }
  CallOptions options() const { return {.group = group, .timeout = timeout}; }
};

Rank root_or_first(const char* name, MaybeInt global, MaybeInt in_group) {
  return either_rank(name, global, in_group).value_or(0);
}

/// Lists of lists come flattened.
std::vector<Tensors> in_rows(const Tensors& flat, size_t rows) {
  std::vector<Tensors> lists(std::max<size_t>(rows, 1));
  for (size_t i = 0; i < flat.size(); ++i) lists[i * lists.size() / flat.size()].push_back(flat[i]);
  return lists;
}

/// With a second output, that gets the sender's rank.
void receive(const Given& g) {
  const int sender = recv(g.output(), either_rank("src", g.global_src, g.group_src), g.message());
  if (g.outputs.size() > 1) g.outputs[1].fill_(sender);
}

/// The output's rows get the counts sent and received.
void swap_counts(const Given& g) {
  g.output()[1].copy_(exchange_counts(g.input(), g.number, g.group).received_tensor);
  g.output()[0].copy_(g.input());
}

/// The backward pass of the call that `op_name` names. Its inputs are the gradients of that one's
/// outputs. It leaves a zero, on which the gradients of that one's inputs depend.
void check_gradients(const Given& g) {
  const Part own{g.group.rank(), g.group.size()};
  if (g.op_name == "all_gather" || g.op_name == "gather") {
    check_is_not_cut(g.op_name, g.inputs.at(own.index));
  } else {
    for (const at::Tensor& gradient : g.inputs)
      check_is_not_cut(g.op_name, gradient, g.op_name == "all_gather_into_tensor" ? own : Part());
  }
  g.output().zero_();
}

/// As the op of a call that moves one way: the graph was compiled with grad mode on, and cannot
/// mark what it receives.
constexpr std::string_view kDifferentiated = "differentiated";

struct InPlaceCall {
  /// A `Message` takes no place in the group's order.
  enum Kind : uint8_t { Overwrites, Updates, Message };

  Kind kind;
  void (*run)(const Given& g);
};

/// The name is the table's own, which outlives the records of calls.
const std::pair<const std::string, InPlaceCall>& call_named(std::string_view name) {
  using enum InPlaceCall::Kind;
  using G = const Given&;
  // clang-format off
  static const std::map<std::string, InPlaceCall, std::less<>> kCalls = {
    {"send", {Message, [](G g) { send(g.input(), g.dst(), g.message()); }}},
    {"recv", {Message, receive}},
    {"send_recv", {Message, [](G g) {
      send_recv(g.input(), g.dst(), g.output(), g.src(), g.message()); }}},
    {"check_gradients", {Message, check_gradients}},
    {"exchange", {Overwrites, swap_counts}},
    {"barrier", {Overwrites, [](G g) { barrier(g.options()); }}},
    {"monitored_barrier", {Overwrites, [](G g) {
      monitored_barrier(g.group, g.timeout); }}},
    {"broadcast", {Updates, [](G g) { broadcast(g.output(), g.src(), g.options()); }}},
    {"all_reduce", {Updates, [](G g) { all_reduce(g.output(), g.op(), g.options()); }}},
    {"reduce", {Updates, [](G g) { reduce(g.output(), g.dst(), g.op(), g.options()); }}},
    {"all_gather", {Overwrites, [](G g) { all_gather(g.outputs, g.input(), g.options()); }}},
    {"gather", {Updates, [](G g) {
      gather(g.input(), g.outputs, root_or_first("dst", g.global_dst, g.group_dst), g.options());
    }}},
    {"scatter", {Overwrites, [](G g) {
      scatter(g.output(), g.inputs, root_or_first("src", g.global_src, g.group_src), g.options());
    }}},
    {"reduce_scatter", {Overwrites, [](G g) {
      reduce_scatter(g.output(), g.inputs, g.op(), g.options()); }}},
    {"all_to_all", {Overwrites, [](G g) { all_to_all(g.outputs, g.inputs, g.options()); }}},
    {"all_gather_into_tensor", {Overwrites, [](G g) {
      all_gather_into_tensor(g.output(), g.input(), g.options()); }}},
    {"reduce_scatter_tensor", {Overwrites, [](G g) {
      reduce_scatter_tensor(g.output(), g.input(), g.op(), g.options()); }}},
    {"all_to_all_single", {Overwrites, [](G g) {
      all_to_all_single(g.output(), g.input(), g.output_splits, g.input_splits, g.options()); }}},
    {"all_reduce_coalesced", {Updates, [](G g) {
      all_reduce_coalesced(g.outputs, g.op(), g.options()); }}},
    {"all_gather_coalesced", {Overwrites, [](G g) {
      all_gather_coalesced(in_rows(g.outputs, g.group.size()), g.inputs, g.options()); }}},
    {"all_gather_into_tensor_coalesced", {Overwrites, [](G g) {
      all_gather_into_tensor_coalesced(g.outputs, g.inputs, g.options()); }}},
    {"reduce_scatter_tensor_coalesced", {Overwrites, [](G g) {
      reduce_scatter_tensor_coalesced(g.outputs, g.inputs, g.op(), g.options()); }}},
    {"broadcast_multigpu", {Updates, [](G g) {
      broadcast_multigpu(g.outputs, g.src(), g.number, g.options()); }}},
    {"all_reduce_multigpu", {Updates, [](G g) {
      all_reduce_multigpu(g.outputs, g.op(), g.options()); }}},
    {"reduce_multigpu", {Updates, [](G g) {
      reduce_multigpu(g.outputs, g.dst(), g.op(), g.number, g.options()); }}},
    {"all_gather_multigpu", {Overwrites, [](G g) {
      all_gather_multigpu(in_rows(g.outputs, g.inputs.size()), g.inputs, g.options()); }}},
    {"reduce_scatter_multigpu", {Overwrites, [](G g) {
      reduce_scatter_multigpu(g.outputs, in_rows(g.inputs, g.outputs.size()), g.op(), g.options());
    }}},
  };
  // clang-format on
  const auto found = kCalls.find(name);
  if (found == kCalls.end()) throw InvalidArgument("there is no in-place call ", quote(name));
  return *found;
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

Tensors run(std::string_view group, int64_t rank, int64_t size, std::string_view name,
            at::TensorList tensors, int64_t written, std::string_view op, MaybeInt src,
            MaybeInt group_src, MaybeInt dst, MaybeInt group_dst, c10::SymInt number,
            at::OptionalSymIntArrayRef output_splits, at::OptionalSymIntArrayRef input_splits,
            int64_t timeout_ms, int64_t shard_set) {
  return with_handle(group, rank, size, shard_set, [&](const ProcessGroup& handle) {
    const auto& entry = call_named(name);
    const InPlaceCall& call = entry.second;
    Given given{.inputs = tensors.slice(written).vec(),
                .group = handle,
                .timeout = Duration(timeout_ms),
                .op_name = op,
                .global_src = src,
                .group_src = group_src,
                .global_dst = dst,
                .group_dst = group_dst,
                .number = number.expect_int(),
                .output_splits = c10::asIntArrayRefUnchecked(or_empty(output_splits)).vec(),
                .input_splits = c10::asIntArrayRefUnchecked(or_empty(input_splits)).vec()};
    const auto attempt = [&] {
      const bool updates = call.kind == InPlaceCall::Updates;
      if (updates) wait_for_collectives(handle, tensors.at(0));
      given.outputs = fresh_outputs(tensors, written, updates);
      const c10::AutoGradMode grad_mode(c10::GradMode::is_enabled() || op == kDifferentiated);
      call.run(given);
    };
    call.kind == InPlaceCall::Message
        ? attempt()
        : embedding::keep_place(entry.first.c_str(), handle, std::ref(attempt));
    if (op == kDifferentiated && std::ranges::any_of(given.outputs, &at::Tensor::requires_grad)) {
      throw InvalidArgument(
          "a compiled ", name, " got a tensor that requires grad on its sender, and ",
          "sends no gradient back. Use the functional form, in dist_c10d.functional, ",
          "or send tensor.detach()");
    }
    return never_empty(std::move(given.outputs), tensors.at(0));
  });
}

// These two need few of the arguments, so they take them boxed.
enum Position : uint8_t { GroupName, Name = 3, TensorList, Written, OpName };

void shapes_only(const c10::OperatorHandle& /*op*/, c10::Stack* stack) {
  const Tensors tensors = stack->at(TensorList).toTensorVector();
  Tensors outputs = fresh_outputs(tensors, stack->at(Written).toInt(), /*with_values=*/false);
  *stack = {never_empty(std::move(outputs), tensors.at(0))};
}

/// What `mark_cut` is to real tensors. It puts its check in the graph of the backward pass.
class SymbolicMark final : public torch::autograd::Node {
 public:
  SymbolicMark(const c10::OperatorHandle& op, c10::Stack arguments, const Tensors& sources)
      : Node(torch::autograd::collect_next_edges(sources)),
        op_(op),
        arguments_(std::move(arguments)) {
    arguments_[TensorList] = c10::IValue();
    for (const at::Tensor& source : sources) shapes_.push_back(source.sym_sizes().vec());
  }

 private:
  Tensors apply(Tensors&& gradients) override {
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (!gradients[i].defined()) gradients[i] = input_metadata(i).zeros_like();
    }
    gradients.insert(gradients.begin(), gradients[0].new_empty({}));
    c10::Stack stack = arguments_;
    stack[OpName] = std::exchange(stack[Name], "check_gradients");
    stack[TensorList] = gradients;
    stack[Written] = 1;
    op_.callBoxed(stack);
    const at::Tensor zero = stack[0].toTensorVector()[0];
    Tensors zeros;
    for (const auto& shape : shapes_) zeros.push_back(zero.expand_symint(shape));
    return zeros;
  }

  c10::OperatorHandle op_;
  c10::Stack arguments_;
  std::vector<std::vector<c10::SymInt>> shapes_;
};

void under_autograd(const c10::OperatorHandle& op, c10::Stack* stack) {
  const Tensors tensors = stack->at(TensorList).toTensorVector();
  const auto& [name, call] = call_named(stack->at(Name).toStringRef());
  const int64_t written = stack->at(Written).toInt();
  const bool is_message = call.kind == InPlaceCall::Message;
  try {
    std::ranges::for_each(at::TensorList(tensors).slice(0, written), check_has_no_derivative);
  } catch (const Error& error) {
    if (is_message || is_symbolic(tensors[0])) throw;
    embedding::refuse_collective(name.c_str(), stack->at(GroupName).toStringRef(), error);
  }
  Tensors sources;
  if (written != 0 && is_symbolic(tensors[0]) && name != "scatter" && name != "check_gradients")
    std::copy_if(tensors.begin() + written, tensors.end(), std::back_inserter(sources),
                 needs_gradient);
  const NodePointer mark =
      sources.empty() ? NodePointer() : make_node<SymbolicMark>(op, *stack, sources);
  const at::AutoDispatchBelowADInplaceOrView unseen_by_autograd;
  op.callBoxed(stack);
  if (mark) torch::autograd::set_history(stack->at(0).toTensorVector(), mark);
}

TORCH_LIBRARY_FRAGMENT(dist_c10d_graph, library) {
  using torch::CppFunction;
  define_op<run>(
      library, "in_place",
      {"group", "rank", "size", "name", "tensors", "written", "op", "src", "group_src", "dst",
       "group_dst", "number", "output_splits", "input_splits", "timeout_ms", "shard_set"});
  library.impl("in_place", torch::dispatch(c10::DispatchKey::Meta,
                                           CppFunction::makeFromBoxedFunction<shapes_only>()));
  library.impl("in_place", torch::dispatch(c10::DispatchKey::Autograd,
                                           CppFunction::makeFromBoxedFunction<under_autograd>()));
}

}  // namespace
}  // namespace dist_c10d
