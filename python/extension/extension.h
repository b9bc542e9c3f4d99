// Python's door to the core.
#pragma once

#include <pybind11/chrono.h>
#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <memory>

#include "dist_c10d/bindings.h"

namespace dist_c10d::python {

namespace py = pybind11;

/// For every function that may block, or wait for a thread that needs Python.
using WithoutGil = py::call_guard<py::gil_scoped_release>;

/// A reference that any thread may copy and drop.
inline std::shared_ptr<py::object> share_across_threads(py::object object) {
  return {new py::object(std::move(object)), [](py::object* reference) {
            if (Py_IsInitialized() == 0) return;
            const py::gil_scoped_acquire gil;
            delete reference;
          }};
}

/// Throws `WrongType` for what no parameter takes. The result borrows nothing from Python, so it
/// can be used without the GIL. `depth` counts the containers around the object.
c10::IValue from_python(py::handle object, int depth = 0);
py::object to_python(c10::IValue value);

void bind_values(py::module_& module);
void bind_functions(py::module_& module);
void bind_files(py::module_& module);
void bind_interop(py::module_& module);

}  // namespace dist_c10d::python
