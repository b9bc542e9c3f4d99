#include "torchbind/tracing.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/jit/frontend/tracer.h>
#include <torch/csrc/jit/ir/ir.h>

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
jit::Value* run_and_record(const c10::FunctionSchema& schema, const Boxed& boxed, Stack& stack) {
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): the original is unset below.
  const auto state = jit::tracer::getTracingState();
  std::vector<jit::Value*> inputs;
  for (const c10::IValue& argument : jit::last(stack, schema.arguments().size()))
    inputs.push_back(trace_input(*state, argument));
  {
    jit::tracer::setTracingState(nullptr);
    const auto resume = c10::make_scope_exit([&] { jit::tracer::setTracingState(state); });
    embedding::rehearse([&] { boxed(stack); });
  }
  return add_node(*state->graph, schema.name(), inputs, schema.returns()[0].type());
}

void trace_call(const c10::FunctionSchema& schema, const Boxed& boxed, Stack& stack) {
  const auto arguments = jit::last(stack, schema.arguments().size());
  const c10::TypePtr result_type = schema.returns()[0].type();
  const auto async_op = schema.argumentIndexWithName("async_op");
  const bool returns_work =
      result_type->cast<c10::ClassType>() || result_type->cast<c10::ListType>();
  if (returns_work || (async_op && arguments[*async_op].toBool())) {
    throw InvalidArgument("torch.jit.trace cannot record an asynchronous ", schema.name(),
                          "; script the code instead");
  }
  jit::Value* result = run_and_record(schema, boxed, stack);
  if (stack.back().isTensor() || stack.back().isTuple())
    jit::tracer::getTracingState()->setValue(stack.back(), result);
}

/// The tracer keeps an integer as a constant, so the trace asks again and compares.
void trace_question(const c10::FunctionSchema& schema, const Boxed& boxed, Stack& stack) {
  jit::Value* actual = run_and_record(schema, boxed, stack);
  jit::Graph& graph = *actual->owningGraph();
  c10::IValue traced = stack.back();
  if (traced.isInt()) {
    traced = std::vector{traced.toInt()};
    actual = graph.insertNode(graph.createList(c10::IntType::get(), {actual}))->output();
  }
  const std::string question = c10::Symbol::fromQualString(schema.name()).toUnqualString();
  add_node(graph, "dist_c10d::check_traced_answer",
           {graph.insertConstant(question), graph.insertConstant(traced), actual},
           c10::NoneType::get());
}

bool gives_ranks(const c10::FunctionSchema& schema) {
  const c10::Type& result = *schema.returns()[0].type();
  return result == *c10::IntType::get() || result == *c10::ListType::ofInts();
}

}  // namespace

Boxed with_tracing(const c10::FunctionSchema& schema, Boxed boxed) {
  const auto trace = gives_ranks(schema) ? trace_question : trace_call;
  return [schema, trace, boxed = std::move(boxed)](Stack& stack) {
    jit::tracer::isTracing() ? trace(schema, boxed, stack) : boxed(stack);
  };
}

void check_traced_answer(const std::string& question, const std::vector<int64_t>& traced,
                         const std::vector<int64_t>& actual) {
  if (actual == traced) return;
  throw WrongShard(question, " gave ", at::IntArrayRef(traced),
                   " when this model was traced, but gives ", at::IntArrayRef(actual),
                   " here; trace it for this rank, or script it");
}

}  // namespace dist_c10d::torchbind
