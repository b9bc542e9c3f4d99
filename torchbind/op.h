#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/stack.h>

#include <algorithm>

#include "dist_c10d/bindings.h"

namespace dist_c10d::torchbind {

using bindings::Arg;
using torch::jit::Stack;

/// A definition as one of TorchScript's ops or methods.
struct Op {
  const bindings::Definition& definition;
  c10::FunctionSchema schema;
  /// A function that is a method of the frontend has no use for `self`.
  size_t ignored = 0;

  /// Replaces its arguments, on top of the stack, with its result.
  void run(Stack& stack) const {
    const size_t first = stack.size() - schema.arguments().size();
    c10::IValue result = definition.run(stack.data() + first + ignored);
    while (stack.size() > first + 1) stack.pop_back();
    (stack.size() == first ? stack.emplace_back() : stack.back()).swap(result);
  }

  std::optional<size_t> position_of(Arg role) const {
    const auto found = std::ranges::find(definition.roles, role);
    if (found == definition.roles.end()) return std::nullopt;
    return found - definition.roles.begin();
  }
};

/// Runs the op, and records it in the trace that is being made. If it gives ranks or a size, the
/// trace passes them to `check_traced_answer`.
void run_traced(const Op& op, Stack& stack);

/// Takes a question and two answers. Throws `WrongShard` unless those are equal.
c10::IValue check_traced_answer(const c10::IValue* arguments);

}  // namespace dist_c10d::torchbind
