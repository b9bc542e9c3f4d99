// Makes TorchScript's ops and methods of the schemas and functions in bindings/.
#pragma once

#include <c10/util/Metaprogramming.h>
#include <torch/custom_class.h>

#include <type_traits>

#include "torchbind/convert.h"
#include "torchbind/unpickled.h"

namespace dist_c10d::torchbind {

using Stack = torch::jit::Stack;
using Boxed = std::function<void(Stack&)>;

template <class Fn>
using Signature = std::type_identity<typename c10::guts::infer_function_traits_t<Fn>::func_type>;

template <class Fn, class Result, class... Args>
Boxed box_as(Fn fn, std::type_identity<Result(Args...)> /*signature*/) {
  return [fn](Stack& stack) {
    const auto call = [&]<size_t... I>(std::index_sequence<I...>) {
      [[maybe_unused]] const c10::IValue* arguments = stack.data() + stack.size() - sizeof...(I);
      return fn(Convert<std::decay_t<Args>>::from(arguments[I])...);
    };
    c10::IValue result;
    if constexpr (std::is_void_v<Result>) {
      call(std::index_sequence_for<Args...>());
    } else {
      result = Convert<Result>::to(call(std::index_sequence_for<Args...>()));
    }
    torch::jit::drop(stack, sizeof...(Args));
    stack.push_back(std::move(result));
  };
}

/// A function that replaces its arguments, on top of the stack, with its result.
template <class Fn>
Boxed box(Fn fn) {
  return box_as(fn, Signature<Fn>());
}

/// The same, for a function whose result is to be passed through `finish`.
template <class Fn, class Finish, class Result, class... Args>
Boxed box_then(Fn fn, Finish finish, std::type_identity<Result(Args...)> /*signature*/) {
  return box([=](Args... arguments) { return finish(fn(arguments...)); });
}

/// Adds methods to a class of `torch.classes.dist_c10d`.
class ClassBinder {
 public:
  /// Every class is declared before any gets methods, so that schemas may name each other's.
  template <class MadeFrom>
  static ClassBinder declare(const std::string& name) {
    const torch::class_<Holder<MadeFrom>> registered("dist_c10d", name);
    return ClassBinder(name);
  }

  /// The schema leaves out `self`, which is the first parameter of `fn`.
  template <class Fn>
  const ClassBinder& method(const std::string& schema, Fn fn) const {
    return add(schema, box(fn));
  }

  /// For `__init__`. `fn` takes no `self`, and returns what the object is made from.
  template <class Fn>
  const ClassBinder& initializer(const std::string& schema, Fn fn) const {
    const auto finish = [](auto value) { return hold(std::move(value)); };
    return add_initializer(schema, box_then(fn, finish, Signature<Fn>()));
  }

  /// The same, for a handle's `__setstate__`.
  template <class Fn>
  const ClassBinder& unpickler(const std::string& schema, Fn fn) const {
    const auto finish = [](auto value) {
      auto handle = hold(std::move(value));
      note_unpickled(handle);
      return handle;
    };
    return add_initializer(schema, box_then(fn, finish, Signature<Fn>()));
  }

  /// A method that ignores `self`.
  const ClassBinder& function(const std::string& schema, Boxed boxed) const;

 private:
  explicit ClassBinder(std::string name) : name_(std::move(name)) {}
  const ClassBinder& add(const std::string& schema, Boxed boxed) const;
  const ClassBinder& add_initializer(const std::string& schema, Boxed boxed) const;

  std::string name_;
};

/// Registers `torch.ops.dist_c10d.<name>`. No optimiser pass drops, merges, folds or moves it, and
/// with `is_traced`, `torch.jit.trace` records it.
void define_op(const std::string& schema, Boxed boxed, bool is_traced);

}  // namespace dist_c10d::torchbind
