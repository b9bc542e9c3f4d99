#include "function.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/TracerMode.h>
#include <c10/util/SmallVector.h>
#include <cxxabi.h>

#include <algorithm>

namespace dist_c10d::python {
namespace {

/// A call as the interpreter passes it: the positional arguments, then one for each keyword.
struct Given {
  PyObject* const* values;
  Py_ssize_t positional;
  PyObject* keywords;
};

using Arguments = c10::SmallVector<py::handle, 10>;

py::object checked(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

bool is_torch_watching() {
  return at::tracer::impl::is_dispatch_enabled() || at::impl::torch_function_mode_enabled();
}

class Function {
 public:
  Function(Definition definition, std::vector<Parameter> parameters, py::object fallback,
           bool is_seen_by_torch)
      : definition_(std::move(definition)),
        name_(definition_.schema.substr(0, definition_.schema.find('('))),
        parameters_(std::move(parameters)),
        fallback_(std::move(fallback)),
        is_seen_by_torch_(is_seen_by_torch) {}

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
    Arguments arguments(parameters_.size());
    if (!(is_seen_by_torch_ && is_torch_watching()) && arrange(given, arguments)) {
      try {
        return definition_.call(arguments.data());
      } catch (const WrongType&) {  // NOLINT(bugprone-empty-catch): handled below.
      }
    }
    return checked(
        PyObject_Vectorcall(fallback_.ptr(), given.values, given.positional, given.keywords));
  }

  /// Puts the arguments in the parameters' order, with the defaults. False if they do not fit.
  bool arrange(const Given& given, Arguments& arguments) const {
    if (given.positional > std::ssize(parameters_)) return false;
    std::copy_n(given.values, given.positional, arguments.begin());
    const Py_ssize_t keywords = given.keywords == nullptr ? 0 : PyTuple_GET_SIZE(given.keywords);
    for (Py_ssize_t i = 0; i < keywords; ++i) {
      const size_t position = position_of(PyTuple_GET_ITEM(given.keywords, i));
      if (position == parameters_.size() || arguments[position]) return false;
      arguments[position] = given.values[given.positional + i];
    }
    for (size_t i = 0; i < parameters_.size(); ++i) {
      if (!arguments[i]) arguments[i] = parameters_[i].default_value;
      if (!arguments[i] || (arguments[i].is_none() && !parameters_[i].takes_none)) return false;
    }
    return true;
  }

  size_t position_of(py::handle keyword) const {
    // Keywords are nearly always interned, as the names are.
    auto found = std::ranges::find_if(parameters_, [&](auto& p) { return p.name.is(keyword); });
    if (found == parameters_.end())
      found = std::ranges::find_if(parameters_, [&](auto& p) { return p.name.equal(keyword); });
    return found - parameters_.begin();
  }

  Definition definition_;
  std::string name_;
  std::vector<Parameter> parameters_;
  py::object fallback_;
  bool is_seen_by_torch_;
  PyMethodDef entry_{};
};

}  // namespace

py::object make_function(const Definition& definition, std::vector<Parameter> parameters,
                         py::object fallback, bool is_seen_by_torch) {
  py::object function = Function::expose(std::make_unique<Function>(
      definition, std::move(parameters), std::move(fallback), is_seen_by_torch));
  return definition.owner.empty() ? function : checked(PyInstanceMethod_New(function.ptr()));
}

}  // namespace dist_c10d::python
