// torch.jit.trace records only the dispatcher's ops by itself, so ours record themselves.
#include <c10/util/ScopeExit.h>
#include <torch/csrc/jit/frontend/tracer.h>
#include <torch/csrc/jit/ir/ir.h>

#include "dist_c10d/embedding.h"
#include "torchbind/op.h"

namespace dist_c10d::torchbind {
namespace {

namespace jit = torch::jit;

jit::Value* trace_input(jit::tracer::TracingState& state, const c10::IValue& value) {
  // A handle that is an attribute of the traced module stays one; any other becomes a constant.
  if (value.isTensor() || (value.isObject() && state.hasValue(value))) return state.getValue(value);
  if (!value.isList()) return state.graph->insertConstant(value);
  std::vector<jit::Value*> items;
  for (const c10::IValue& item : value.toListRef()) items.push_back(trace_input(state, item));
  return state.graph->insertNode(state.graph->createList(value.toList().elementType(), items))
      ->output();
}

jit::Value* add_node(jit::Graph& graph, const std::string& op, at::ArrayRef<jit::Value*> inputs,
                     const c10::TypePtr& result_type) {
  jit::Node* node = graph.insertNode(graph.create(c10::Symbol::fromQualString(op), inputs));
  jit::tracer::recordSourceLocation(node);
  return node->output()->setType(result_type);
}

/// Runs the op, and returns its result in the trace.
jit::Value* run_and_record(const Op& op, Stack& stack) {
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): the original is unset below.
  const auto state = jit::tracer::getTracingState();
  std::vector<jit::Value*> inputs;
  for (const c10::IValue& argument : jit::last(stack, op.schema.arguments().size()))
    inputs.push_back(trace_input(*state, argument));
  {
    jit::tracer::setTracingState(nullptr);
    const auto resume = c10::make_scope_exit([&] { jit::tracer::setTracingState(state); });
    embedding::dry_run([&] { op.run(stack); });
  }
  return add_node(*state->graph, op.schema.name(), inputs, op.schema.returns()[0].type());
}

/// Whether Python may have taken a number from one of the trace's tensors so far, which the tracer
/// does not record. `tolist` and `numpy` leave a `resolve_neg`. `item` needs a single element.
bool may_have_read_a_tensor(jit::Graph& graph) {
  std::unordered_set<const jit::Value*> from_data;
  const auto may_have_been_read = [&](const jit::Value* value) {
    from_data.insert(value);
    const auto tensor = value->type()->cast<c10::TensorType>();
    return tensor && tensor->numel() == 1 &&
           (!value->hasUses() || !at::isFloatingType(tensor->scalarType().value_or(at::kLong)));
  };
  if (std::ranges::any_of(graph.inputs(), may_have_been_read)) return true;
  for (const jit::Node* node : graph.nodes()) {
    const auto is_from_data = [&](const jit::Value* value) { return from_data.contains(value); };
    // Sizes that follow from shapes are checked against those when the trace runs.
    if (node->kind() == jit::aten::size || std::ranges::none_of(node->inputs(), is_from_data))
      continue;
    if (node->kind() == jit::aten::resolve_neg ||
        std::ranges::any_of(node->outputs(), may_have_been_read))
      return true;
  }
  return false;
}

/// A call that only joins is left out: each member checks its own size against its input.
void check_splits_are_constants(const Op& op, at::ArrayRef<c10::IValue> arguments) {
  if (!op.position_of(Arg::SplitSizes)) return;
  for (const auto position : {op.position_of(Arg::SplitSizes), op.position_of(Arg::JoinSizes)}) {
    if (!position || arguments[*position].isNone() || arguments[*position].toListRef().empty())
      continue;
    if (!may_have_read_a_tensor(*jit::tracer::getTracingState()->graph)) return;
    throw InvalidArgument(
        "torch.jit.trace would keep the ", op.schema.arguments()[*position].name(), " of ",
        op.schema.name(),
        " as constants, but they may have been read from a tensor; script the code "
        "that makes the call, or use functional.exchange");
  }
}

void trace_call(const Op& op, Stack& stack) {
  const c10::FunctionSchema& schema = op.schema;
  const auto arguments = jit::last(stack, schema.arguments().size());
  const c10::TypePtr result_type = schema.returns()[0].type();
  const auto async_op = op.position_of(Arg::Async);
  const bool returns_work =
      result_type->cast<c10::ClassType>() || result_type->cast<c10::ListType>();
  if (returns_work || (async_op && arguments[*async_op].toBool())) {
    throw InvalidArgument("torch.jit.trace cannot record an asynchronous ", schema.name(),
                          "; script the code instead");
  }
  check_splits_are_constants(op, arguments);
  jit::Value* result = run_and_record(op, stack);
  if (stack.back().isTensor() || stack.back().isTuple())
    jit::tracer::getTracingState()->setValue(stack.back(), result);
}

/// The tracer keeps an integer as a constant, so the trace asks again and compares.
void trace_question(const Op& op, Stack& stack) {
  jit::Value* actual = run_and_record(op, stack);
  jit::Graph& graph = *actual->owningGraph();
  c10::IValue traced = stack.back();
  if (traced.isInt()) {
    traced = std::vector{traced.toInt()};
    actual = graph.insertNode(graph.createList(c10::IntType::get(), {actual}))->output();
  }
  const std::string question = c10::Symbol::fromQualString(op.schema.name()).toUnqualString();
  add_node(graph, "dist_c10d::check_traced_answer",
           {graph.insertConstant(question), graph.insertConstant(traced), actual},
           c10::NoneType::get());
}

}  // namespace

void run_traced(const Op& op, Stack& stack) {
  const c10::Type& result = *op.schema.returns()[0].type();
  const bool gives_ranks = result == *c10::IntType::get() || result == *c10::ListType::ofInts();
  gives_ranks ? trace_question(op, stack) : trace_call(op, stack);
}

c10::IValue check_traced_answer(const c10::IValue* arguments) {
  const auto [traced, actual] = std::pair(arguments[1].toIntVector(), arguments[2].toIntVector());
  if (actual == traced) return {};
  throw WrongShard(arguments[0].toStringRef(), " gave ", at::IntArrayRef(traced),
                   " when this model was traced, but gives ", at::IntArrayRef(actual),
                   " here; trace it for this rank, or script it");
}

}  // namespace dist_c10d::torchbind
