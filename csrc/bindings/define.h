// Adds functions and methods to the table, whose arguments are converted by their C++ types.
#pragma once

#include <c10/util/Metaprogramming.h>

#include "calls/values.h"

namespace dist_c10d::bindings {

using Definitions = std::vector<Definition>;
using Handle = const ProcessGroup&;
using Text = const std::string&;
using MaybeText = const std::optional<std::string>&;

template <class Fn>
struct ParametersOf {
  using List = c10::guts::infer_function_traits_t<Fn>::parameter_types;
};
template <class Result, class Self, class... Parameters>
struct ParametersOf<Result (Self::*)(Parameters...) const> {
  using List = c10::guts::typelist::typelist<Self, Parameters...>;
};

template <class Fn, class... Parameters, size_t... I>
auto invoke_as(Fn fn, [[maybe_unused]] const IValue* values,
               c10::guts::typelist::typelist<Parameters...>* /*types*/,
               std::index_sequence<I...> /*positions*/) {
  return std::invoke(fn, from_value<std::decay_t<Parameters>>(values[I])...);
}

template <class Fn, class List = ParametersOf<Fn>::List>
auto invoke_on(Fn fn, const IValue* values) {
  return invoke_as(fn, values, static_cast<List*>(nullptr),
                   std::make_index_sequence<c10::guts::typelist::size<List>::value>());
}

/// Adds definitions of one kind, or the methods of one class.
struct Definer {
  Definitions& table;
  Kind kind;
  std::string owner;
  bool is_collective = false;

  /// `fn` may be a pointer to a member. Otherwise it takes a method's object first.
  const Definer& add(const char* schema, auto fn) const {
    const auto run = [fn](const IValue* values) {
      return result_of([&] { return invoke_on(fn, values); });
    };
    table.push_back({kind, owner, schema, run, is_collective});
    return *this;
  }

  /// For `__init__` and `__setstate__`. `make` takes no object, and returns what that will hold.
  /// `then` is given the object.
  const Definer& add_constructor(const char* schema, auto make,
                                 void (*then)(const IValue&) = nullptr) const {
    const auto run = [make, then](const IValue* values) {
      expect_type(values[0].isObject());
      values[0].toObjectRef().setSlot(0, capsule_of(invoke_on(make, values + 1)));
      if (then != nullptr) then(values[0]);
      return IValue();
    };
    table.push_back({kind, owner, schema, run});
    return *this;
  }
};

void define_handles(Definitions& table);
void define_stores(Definitions& table);

}  // namespace dist_c10d::bindings
