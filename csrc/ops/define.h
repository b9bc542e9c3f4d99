// What the ops of `dist_c10d_graph` share. A call takes a handle as its first three arguments: the
// group's name, and the rank and the size that the graph expects of it, or -1. Their schemas are
// saved format.
#pragma once

#include <ATen/core/op_registration/infer_schema.h>
#include <torch/library.h>

#include "ops/package_run.h"

namespace dist_c10d {

using MaybeInt = std::optional<int64_t>;

/// Defines an op with the types of `Kernel` and these names. A schema in words would need
/// TorchScript's parser.
template <auto& Kernel>
void define_op(torch::Library& library, const char* name, const std::vector<std::string>& names) {
  const auto inferred = c10::inferFunctionSchemaFlattenedReturns<decltype(&Kernel)>();
  TORCH_INTERNAL_ASSERT(names.size() == inferred.arguments().size());
  std::vector<c10::Argument> arguments;
  for (const c10::Argument& unnamed : inferred.arguments()) {
    const std::string& word = names[arguments.size()];
    // Files from 0.2.0 lack that one.
    const auto otherwise = word == "shard_set" ? std::optional(c10::IValue(0)) : std::nullopt;
    arguments.emplace_back(word, unnamed.type(), unnamed.real_type(), std::nullopt, otherwise);
  }
  std::vector<c10::Argument> returns;
  for (const c10::Argument& result : inferred.returns()) returns.emplace_back("", result.type());
  c10::FunctionSchema schema(name, "", std::move(arguments), std::move(returns));
  schema.setAliasAnalysis(c10::AliasAnalysisKind::CONSERVATIVE);
  // Without this tag, a tracer makes the call itself if its tensors are literals.
  library.def(std::move(schema), {at::Tag::nondeterministic_seeded});
  library.impl(name, torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, Kernel));
}

template <auto& Kernel>
auto find_op(const char* name) {
  return c10::Dispatcher::singleton()
      .findSchemaOrThrow(c10::str("dist_c10d_graph::", name).c_str(), "")
      .template typed<std::remove_reference_t<decltype(Kernel)>>();
}

/// Whether it belongs to a graph that is being made, and has no values.
inline bool is_symbolic(const at::Tensor& x) {
  return x.is_meta() || x.key_set().has(c10::DispatchKey::Python);
}

/// Graphs hold None for an empty list, whose type torch would lose.
inline c10::SymIntArrayRef or_empty(at::OptionalSymIntArrayRef sizes) {
  return sizes.value_or(c10::SymIntArrayRef());
}

}  // namespace dist_c10d
