// Python functions that cost a fraction of pybind11's, and that can hand a call over to another.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "extension.h"

namespace dist_c10d::python {

/// Takes one argument for each parameter. Throws `WrongType` before it has done anything, or never.
using Call = std::function<py::object(const py::handle* arguments)>;

/// Thrown for an argument that is not of its parameter's type.
struct WrongType {};

/// A row of the tables in bindings/.
struct Definition {
  /// The class of a method. Empty for a function.
  std::string owner;
  std::string schema;
  Call call;
  /// It takes a place in its group's order.
  bool is_collective = false;
};

struct Parameter {
  py::str name;
  bool takes_none = false;
  /// Null if there is none.
  py::object default_value;
};

/// A function, or a method, that runs `definition`. A call goes to `fallback` instead if the
/// arguments are not plainly what `parameters` ask for or, with `is_seen_by_torch`, if torch is
/// tracing or intercepting calls.
py::object make_function(const Definition& definition, std::vector<Parameter> parameters,
                         py::object fallback, bool is_seen_by_torch);

}  // namespace dist_c10d::python
