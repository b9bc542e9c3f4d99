// The core's definitions as Python functions, which cost a fraction of pybind11's.
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/TracerMode.h>
#include <c10/util/SmallVector.h>
#include <cxxabi.h>
#include <torch/csrc/Exceptions.h>

#include <algorithm>

#include "extension.h"

namespace dist_c10d::python {
namespace {

using bindings::Definition;

constexpr Py_ssize_t kLongestKeptText = 64;

struct Parameter {
  py::str name;
  bool takes_none = false;
  std::optional<c10::IValue> default_value;
  /// A loop passes the same op or name each time, and converting it allocates. The GIL guards this.
  mutable std::pair<py::object, c10::IValue> last_text;

  c10::IValue convert(py::handle object) const {
    if (!PyUnicode_CheckExact(object.ptr())) return from_python(object);
    if (!object.is(last_text.first)) {
      if (PyUnicode_GET_LENGTH(object.ptr()) > kLongestKeptText) return from_python(object);
      last_text = {py::reinterpret_borrow<py::object>(object), from_python(object)};
    }
    return last_text.second;
  }
};

/// A call as the interpreter passes it: the positional arguments, then one for each keyword.
struct Given {
  PyObject* const* values;
  Py_ssize_t positional;
  PyObject* keywords;
};

py::object checked(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

bool is_torch_watching() {
  return at::tracer::impl::is_dispatch_enabled() || at::impl::torch_function_mode_enabled();
}

/// Runs a definition. A call goes to `fallback` instead if the arguments are not plainly what the
/// parameters ask for or, with `is_seen_by_torch`, if torch is tracing or intercepting calls.
class Function {
 public:
  Function(const Definition& definition, std::vector<Parameter> parameters, py::object fallback,
           bool is_seen_by_torch)
      : definition_(definition),
        name_(definition.schema.substr(0, definition.schema.find('('))),
        parameters_(std::move(parameters)),
        fallback_(std::move(fallback)),
        is_seen_by_torch_(is_seen_by_torch),
        may_warn_(definition.kind == bindings::Kind::InPlace && !definition.is_collective &&
                  std::ranges::count(definition.roles, bindings::Arg::Input) != 0) {}

  /// The Python function, which owns `function`.
  static py::object expose(std::unique_ptr<Function> function) {
    PyMethodDef& entry = function->entry_;
    entry = {function->name_.c_str(),
             reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(enter)),
             METH_FASTCALL | METH_KEYWORDS, function->definition_.schema.c_str()};
    const py::capsule self(function.release(),
                           [](void* self) { delete static_cast<Function*>(self); });
    return checked(PyCFunction_New(&entry, self.ptr()));
  }

 private:
  static PyObject* enter(PyObject* self, PyObject* const* values, Py_ssize_t positional,
                         PyObject* keywords) {
    try {
      const auto* function = static_cast<const Function*>(PyCapsule_GetPointer(self, nullptr));
      return function->run({values, positional, keywords}).release().ptr();
    } catch (const abi::__forced_unwind&) {
      throw;  // How Python ends a daemon thread.
    } catch (...) {
      py::detail::try_translate_exceptions();
      return nullptr;
    }
  }

  py::object run(const Given& given) const {
    if (!(is_seen_by_torch_ && is_torch_watching())) {
      try {
        // They are made and dropped with the GIL, which libtorch takes whenever a tensor that
        // Python knows gains its second reference or loses it.
        const auto arguments = arranged(given);
        return to_python(may_warn_ ? call_with_warnings(arguments.data()) : call(arguments.data()));
      } catch (const bindings::WrongType&) {  // NOLINT(bugprone-empty-catch): handled below.
      }
    }
    return checked(
        PyObject_Vectorcall(fallback_.ptr(), given.values, given.positional, given.keywords));
  }

  c10::IValue call(const c10::IValue* arguments) const {
    const py::gil_scoped_release released;
    return definition_.run(arguments);
  }

  /// Makes the core's warnings Python's.
  c10::IValue call_with_warnings(const c10::IValue* arguments) const {
    torch::PyWarningHandler handler;
    try {
      return call(arguments);
    } catch (...) {
      handler.set_in_exception();
      throw;
    }
  }

  /// The arguments in the parameters' order, with the defaults. Throws `WrongType` unless they fit.
  c10::SmallVector<c10::IValue, 10> arranged(const Given& given) const {
    if (given.positional > std::ssize(parameters_)) throw bindings::WrongType();
    c10::SmallVector<py::handle, 10> objects(parameters_.size());
    std::copy_n(given.values, given.positional, objects.begin());
    const Py_ssize_t keywords = given.keywords == nullptr ? 0 : PyTuple_GET_SIZE(given.keywords);
    for (Py_ssize_t i = 0; i < keywords; ++i) {
      const size_t position = position_of(PyTuple_GET_ITEM(given.keywords, i));
      if (position == parameters_.size() || objects[position]) throw bindings::WrongType();
      objects[position] = given.values[given.positional + i];
    }
    c10::SmallVector<c10::IValue, 10> values;
    for (const Parameter& parameter : parameters_) {
      const py::handle object = objects[values.size()];
      if (object ? object.is_none() && !parameter.takes_none : !parameter.default_value)
        throw bindings::WrongType();
      values.push_back(object ? parameter.convert(object) : *parameter.default_value);
    }
    return values;
  }

  size_t position_of(py::handle keyword) const {
    // Keywords are nearly always interned, as the names are.
    auto found = std::ranges::find_if(parameters_, [&](auto& p) { return p.name.is(keyword); });
    if (found == parameters_.end())
      found = std::ranges::find_if(parameters_, [&](auto& p) { return p.name.equal(keyword); });
    return found - parameters_.begin();
  }

  const Definition& definition_;
  std::string name_;
  std::vector<Parameter> parameters_;
  py::object fallback_;
  bool is_seen_by_torch_;
  /// A send may warn of a gradient.
  bool may_warn_;
  PyMethodDef entry_{};
};

py::object make_function(const Definition& definition, std::vector<Parameter> parameters,
                         py::object fallback, bool is_seen_by_torch) {
  py::object function = Function::expose(std::make_unique<Function>(
      definition, std::move(parameters), std::move(fallback), is_seen_by_torch));
  return definition.owner.empty() ? function : checked(PyInstanceMethod_New(function.ptr()));
}

}  // namespace

void bind_functions(py::module_& module) {
  using enum bindings::Kind;
  py::class_<Parameter>(module, "Parameter")
      .def(py::init<py::str, bool>())
      .def(py::init([](py::str name, bool takes_none, py::handle otherwise) {
        return Parameter{std::move(name), takes_none, from_python(otherwise)};
      }));
  py::class_<Definition>(module, "Definition")
      .def_readonly("owner", &Definition::owner)
      .def_readonly("schema", &Definition::schema)
      .def_readonly("call", &Definition::call)
      .def_readonly("is_collective", &Definition::is_collective)
      .def_readonly("is_one_way", &Definition::is_one_way)
      .def_readonly("is_cut", &Definition::is_cut)
      .def_property_readonly(
          "roles", [](const Definition& it) { return c10::fmap(it.roles, bindings::to_string); })
      .def_property_readonly("is_rank_query",
                             [](const Definition& it) { return it.kind == RankQuery; })
      .def_property_readonly("is_in_place", [](const Definition& it) { return it.kind == InPlace; })
      .def_property_readonly("is_functional",
                             [](const Definition& it) { return it.kind == Functional; })
      .def("make_function", make_function);
  module.def("definitions", bindings::definitions, py::return_value_policy::reference);
}

}  // namespace dist_c10d::python
