// What the ops of `dist_c10d_graph` share. A call takes a handle as its first three arguments: the
// group's name, and the rank and the size that the graph expects of it, or -1. Their schemas are
// saved format.
#pragma once

#include <ATen/core/op_registration/infer_schema.h>
#include <torch/library.h>

#include "dist_c10d/process_group.h"

namespace dist_c10d {

/// How `Package::run` reaches the ops that its compiled code calls.
struct PackageRun {
  const std::map<std::string, std::string>& renames;
  /// What an op threw. AOTInductor keeps only its text.
  std::exception_ptr error;

  static inline thread_local PackageRun* current = nullptr;
};

/// Returns `call(handle)`, for the handle that an op's arguments stand for.
template <class Call>
auto with_handle(std::string_view group, int64_t rank, int64_t size, int64_t shard_set, Call call) {
  PackageRun* const run = PackageRun::current;
  try {
    std::string name(group);
    if (run != nullptr && run->renames.contains(name)) name = run->renames.at(name);
    return call(ProcessGroup(std::move(name), rank, size, shard_set));
  } catch (...) {
    if (run != nullptr) run->error = std::current_exception();
    throw;
  }
}

/// Defines an op with the types of `Kernel` and these names. The last have `defaults`, since older
/// files lack them. A schema in words would need TorchScript's parser.
template <auto& Kernel>
void define_op(torch::Library& library, const char* name, const std::vector<std::string>& names,
               const std::vector<c10::IValue>& defaults = {}) {
  const auto inferred = c10::inferFunctionSchemaFlattenedReturns<decltype(&Kernel)>();
  TORCH_INTERNAL_ASSERT(names.size() == inferred.arguments().size());
  std::vector<c10::Argument> arguments;
  for (const c10::Argument& unnamed : inferred.arguments()) {
    const size_t from_end = names.size() - arguments.size();
    const auto otherwise = from_end > defaults.size()
                               ? std::nullopt
                               : std::optional(defaults[defaults.size() - from_end]);
    arguments.emplace_back(names[arguments.size()], unnamed.type(), unnamed.real_type(),
                           std::nullopt, otherwise);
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
      .findSchemaOrThrow(concat("dist_c10d_graph::", name).c_str(), "")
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
