// The tables in bindings/, with Python's conversions. _eager.py makes functions and classes of
// them.
#include <c10/util/Metaprogramming.h>
#include <torch/csrc/Exceptions.h>

#include "bindings/bindings.h"
#include "convert.h"

namespace dist_c10d::python {
namespace {

using Definitions = std::vector<Definition>;

template <class Fn>
using Signature = std::type_identity<typename c10::guts::infer_function_traits_t<Fn>::func_type>;

/// Only `fn` runs without the GIL: its arguments are made before, and dropped after.
template <class Fn, class Result, class... Args>
Result run(const Fn& fn, const py::handle* objects,
           std::type_identity<Result(Args...)> /*signature*/) {
  const auto arguments = [&]<size_t... I>(std::index_sequence<I...>) {
    return std::tuple<std::decay_t<Args>...>{Convert<std::decay_t<Args>>::from(objects[I])...};
  }(std::index_sequence_for<Args...>());
  const py::gil_scoped_release released;
  return std::apply(fn, arguments);
}

template <class Fn>
Call as_call(Fn fn) {
  return [fn](const py::handle* objects) -> py::object {
    using Result = c10::guts::infer_function_traits_t<Fn>::return_type;
    if constexpr (std::is_void_v<Result>) {
      run(fn, objects, Signature<Fn>());
      return py::none();
    } else {
      return Convert<Result>::to(run(fn, objects, Signature<Fn>()));
    }
  };
}

/// Makes the core's warnings Python's.
Call with_warnings(Call call) {
  return [call = std::move(call)](const py::handle* objects) {
    torch::PyWarningHandler handler;
    try {
      return call(objects);
    } catch (...) {
      handler.set_in_exception();
      throw;
    }
  };
}

/// A call that puts what `fn` returns into its first argument.
template <class Fn>
Call as_initializer(Fn fn) {
  return [fn](const py::handle* objects) -> py::object {
    std::any* contents = contents_of(objects[0]);
    expect(contents != nullptr);
    auto value = run(fn, objects + 1, Signature<Fn>());
    *contents = bindings::Held<decltype(value)>(std::move(value));
    return py::none();
  };
}

struct Class {
  Definitions& definitions;
  const char* name;

  const Class& method(const std::string& schema, auto fn) const {
    definitions.push_back({name, schema, as_call(fn)});
    return *this;
  }
  const Class& initializer(const std::string& schema, auto fn) const {
    definitions.push_back({name, schema, as_initializer(fn)});
    return *this;
  }
  const Class& unpickler(const std::string& schema, auto fn) const {
    return initializer(schema, fn);
  }
};

Definitions all_definitions() {
  Definitions all;
  const auto define = [&](const std::string& schema, auto fn) {
    all.push_back({"", schema, as_call(fn)});
  };
  bindings::bind_unrooted(define);
  bindings::bind_rooted(define);
  bindings::bind_functional(define);
  bindings::bind_classic_collectives(Class{all, "ProcessGroup"});
  for (Definition& definition : all) {
    definition.is_collective = !definition.schema.starts_with("functional_copy_to_group") &&
                               !definition.schema.starts_with("functional_send_recv");
  }
  bindings::bind_setup(define);
  bindings::bind_questions(define);
  bindings::bind_messages([&](const std::string& schema, auto fn) {
    all.push_back(
        {"", schema, schema.starts_with("send") ? with_warnings(as_call(fn)) : as_call(fn)});
  });
  bindings::bind_work(Class{all, "Work"});
  bindings::bind_handle(Class{all, "ProcessGroup"});
  bindings::bind_classic_messages(Class{all, "ProcessGroup"});
  bindings::bind_process_group_nccl(Class{all, "ProcessGroupNCCL"},
                                    Class{all, "ProcessGroupNCCLOptions"});
  bindings::bind_stores<Class>({{all, "Store"},
                                {all, "FileStore"},
                                {all, "HashStore"},
                                {all, "PrefixStore"},
                                {all, "TCPStore"}});
  return all;
}

}  // namespace

void bind_definitions(py::module_& module) {
  py::class_<Parameter>(module, "Parameter")
      .def(py::init<py::str, bool>())
      .def(py::init<py::str, bool, py::object>());
  py::class_<Definition>(module, "Definition")
      .def_readonly("owner", &Definition::owner)
      .def_readonly("schema", &Definition::schema)
      .def_readonly("is_collective", &Definition::is_collective)
      .def("make_function", make_function);
  module.def("definitions", all_definitions);
}

}  // namespace dist_c10d::python
