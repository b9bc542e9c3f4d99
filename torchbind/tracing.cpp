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

void run_traced(const c10::FunctionSchema& schema, const Boxed& boxed, Stack& stack) {
  const auto arguments = jit::last(stack, schema.arguments().size());
  const c10::TypePtr result_type = schema.returns()[0].type();
  const auto async_op = schema.argumentIndexWithName("async_op");
  const bool returns_work =
      result_type->cast<c10::ClassType>() || result_type->cast<c10::ListType>();
  if (returns_work || (async_op && arguments[*async_op].toBool())) {
    throw InvalidArgument("torch.jit.trace cannot record an asynchronous ", schema.name(),
                          "; script the code instead");
  }

  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): the original is unset below.
  const auto state = jit::tracer::getTracingState();
  std::vector<jit::Value*> inputs;
  for (const c10::IValue& argument : arguments) inputs.push_back(trace_input(*state, argument));
  {
    jit::tracer::setTracingState(nullptr);
    const auto resume = c10::make_scope_exit([&] { jit::tracer::setTracingState(state); });
    boxed(stack);
  }
  jit::Node* node = state->graph->insertNode(
      state->graph->create(c10::Symbol::fromQualString(schema.name()), inputs));
  jit::tracer::recordSourceLocation(node);
  node->output()->setType(result_type);
  if (stack.back().isTensor()) state->setValue(stack.back(), node->output());
}

}  // namespace

Boxed with_tracing(const c10::FunctionSchema& schema, Boxed boxed) {
  return [schema, boxed = std::move(boxed)](Stack& stack) {
    jit::tracer::isTracing() ? run_traced(schema, boxed, stack) : boxed(stack);
  };
}

}  // namespace dist_c10d::torchbind
