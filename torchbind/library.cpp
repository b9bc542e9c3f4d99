// Makes TorchScript's classes and ops of the core's definitions, when the library is loaded.
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/jit/frontend/function_schema_parser.h>
#include <torch/csrc/jit/frontend/tracer.h>
#include <torch/csrc/jit/runtime/operator.h>
#include <torch/custom_class.h>

#include "torchbind/op.h"

namespace dist_c10d::torchbind {
namespace {

using bindings::Definition;
using bindings::Kind;

std::string expand(const std::string& text);

std::string expand_word(const std::string& word) {
  if (word == "Group") return expand("Union(str, ProcessGroup)?");
  if (word == "AnyStore")
    return expand("Union(Store, FileStore, HashStore, PrefixStore, TCPStore)");
  const auto found = bindings::classes().find(word);
  return found == bindings::classes().end() ? word : found->second->name()->qualifiedName();
}

std::string expand(const std::string& text) {
  const auto is_in_word = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
  std::string expanded;
  for (auto at = text.begin(); at != text.end();) {
    const auto word = std::find_if(at, text.end(), is_in_word);
    expanded.append(at, word);
    at = std::find_if_not(word, text.end(), is_in_word);
    expanded += expand_word({word, at});
  }
  return expanded;
}

bool is_being_exported() {
  using namespace c10::impl;
  return tls_is_dispatch_key_included(c10::DispatchKey::PreDispatch) ||
         TorchDispatchModeTLS::get_mode(TorchDispatchModeKey::PROXY);
}

std::function<void(Stack&)> operation(Op op, bool is_traced) {
  const c10::TypePtr result = op.schema.returns()[0].type();
  const auto is_number = [](const c10::TypePtr& type) { return *type == *c10::IntType::get(); };
  // `if work:` calls `__len__`, which is always 1.
  const bool gives_numbers =
      op.schema.name() != "__len__" &&
      (is_number(result) || std::ranges::any_of(result->containedTypes(), is_number));
  return [op = std::move(op), gives_numbers, is_traced](Stack& stack) {
    if (is_traced && torch::jit::tracer::isTracing()) return run_traced(op, stack);
    // torch.export would run the function, and keep its numbers as constants that nothing checks.
    if (gives_numbers && is_being_exported()) {
      throw InvalidArgument("a graph cannot check what TorchScript's ", op.schema.name(),
                            " gives; use the functions of dist_c10d, such as get_rank");
    }
    op.run(stack);
  };
}

void add_method(const Definition& definition, const std::string& owner) {
  const c10::ClassTypePtr& type = bindings::classes().at(owner);
  c10::FunctionSchema schema = torch::jit::parseSchema(expand(definition.schema));
  std::vector<c10::Argument> arguments = schema.arguments();
  arguments.emplace(arguments.begin(), "self", type);
  schema = schema.cloneWithArguments(std::move(arguments));
  auto method = std::make_unique<torch::jit::BuiltinOpFunction>(
      c10::QualifiedName(*type->name(), schema.name()), schema,
      operation({definition, schema, /*ignored=*/definition.kind != Kind::Method},
                /*is_traced=*/false));
  type->addMethod(method.get());
  torch::registerCustomClassMethod(std::move(method));
}

/// The ops are what the Python package's functions compile to.
void add_op(const Definition& definition) {
  const std::string schema = "dist_c10d::" + expand(definition.schema);
  const bool is_traced = definition.kind != Kind::Query;
  // The optimiser must assume that such an op reads and writes anything. Registered the default
  // way, with its writes declared, a call is dropped if nothing reads them.
  torch::jit::registerOperator(torch::jit::Operator(
      schema, operation({definition, torch::jit::parseSchema(schema)}, is_traced),
      c10::AliasAnalysisKind::CONSERVATIVE));
}

[[maybe_unused]] const bool kRegistered = [] {
  for (const auto& [name, type] : bindings::classes()) torch::registerCustomClass(type);
  for (const Definition& definition : bindings::definitions()) {
    const Kind kind = definition.kind;
    if (kind != Kind::Functional)
      add_method(definition, kind == Kind::Method ? definition.owner : "frontend");
    if (kind != Kind::Method && kind != Kind::SetUp) add_op(definition);
  }
  static const Definition kCheck{
      .kind = Kind::Query,
      .schema = "check_traced_answer(str question, int[] traced, int[] actual) -> NoneType",
      .run = check_traced_answer};
  add_op(kCheck);
  return true;
}();

}  // namespace
}  // namespace dist_c10d::torchbind
