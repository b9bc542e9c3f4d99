#include "torchbind/binder.h"

#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/jit/frontend/function_schema_parser.h>
#include <torch/csrc/jit/runtime/operator.h>

#include <algorithm>
#include <utility>

#include "torchbind/tracing.h"

namespace dist_c10d::torchbind {
namespace {

const std::string kClassPrefix = "__torch__.torch.classes.dist_c10d.";

std::string expand(const std::string& text);

std::string expand_word(const std::string& word) {
  if (word == "Group") return expand("Union(str, ProcessGroup)?");
  if (word == "AnyStore")
    return expand("Union(Store, FileStore, HashStore, PrefixStore, TCPStore)");
  return torch::getCustomClass(kClassPrefix + word) ? kClassPrefix + word : word;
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

/// Our classes go by their short names, `Group` is a handle, a name or None, and `AnyStore` is any
/// of the stores.
std::string expand_schema(const std::string& text) {
  const size_t parameters = text.find('(');
  return text.substr(0, parameters) + expand(text.substr(parameters));
}

c10::FunctionSchema parse_schema(const std::string& text) {
  return torch::jit::parseSchema(expand_schema(text));
}

bool is_being_exported() {
  using namespace c10::impl;
  return tls_is_dispatch_key_included(c10::DispatchKey::PreDispatch) ||
         TorchDispatchModeTLS::get_mode(TorchDispatchModeKey::PROXY);
}

/// torch.export would run the function, and keep its numbers as constants that nothing checks.
Boxed refusing_export(const c10::FunctionSchema& schema, Boxed boxed) {
  const c10::TypePtr result = schema.returns()[0].type();
  const auto is_number = [](const c10::TypePtr& type) { return *type == *c10::IntType::get(); };
  const bool gives_numbers =
      is_number(result) || std::ranges::any_of(result->containedTypes(), is_number);
  if (!gives_numbers || schema.name() == "__len__") return boxed;
  return [name = schema.name(), boxed = std::move(boxed)](Stack& stack) {
    if (is_being_exported()) {
      throw InvalidArgument("a graph cannot check what TorchScript's ", name,
                            " gives; use the functions of dist_c10d, such as get_rank");
    }
    boxed(stack);
  };
}

}  // namespace

const ClassBinder& ClassBinder::add(const std::string& schema, Boxed boxed) const {
  const c10::ClassTypePtr type = torch::getCustomClass(kClassPrefix + name_);
  const c10::FunctionSchema without_self = parse_schema(schema);
  std::vector<c10::Argument> arguments = without_self.arguments();
  arguments.emplace(arguments.begin(), "self", type);
  auto method = std::make_unique<torch::jit::BuiltinOpFunction>(
      kClassPrefix + name_ + "." + without_self.name(),
      without_self.cloneWithArguments(std::move(arguments)),
      refusing_export(without_self, std::move(boxed)));
  type->addMethod(method.get());
  torch::registerCustomClassMethod(std::move(method));
  return *this;
}

const ClassBinder& ClassBinder::add_initializer(const std::string& schema, Boxed boxed) const {
  return add(schema, [boxed = std::move(boxed)](Stack& stack) {
    boxed(stack);
    c10::IValue holder = torch::jit::pop(stack);
    std::exchange(stack.back(), {}).toObject()->setSlot(0, std::move(holder));
  });
}

const ClassBinder& ClassBinder::function(const std::string& schema, Boxed boxed) const {
  return add(schema, [boxed = std::move(boxed)](Stack& stack) {
    boxed(stack);
    stack.erase(stack.end() - 2);
  });
}

void define_op(const std::string& schema, Boxed boxed, bool is_traced) {
  const std::string qualified = "dist_c10d::" + schema;
  const c10::FunctionSchema parsed = parse_schema(qualified);
  boxed = refusing_export(parsed, std::move(boxed));
  if (is_traced) boxed = with_tracing(parsed, std::move(boxed));
  // The optimiser must assume that such an op reads and writes anything. Registered the default
  // way, with its writes declared, a call is dropped if nothing reads them.
  torch::jit::registerOperator(torch::jit::Operator(expand_schema(qualified), std::move(boxed),
                                                    c10::AliasAnalysisKind::CONSERVATIVE));
}

}  // namespace dist_c10d::torchbind
