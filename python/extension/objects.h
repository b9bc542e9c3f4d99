// The Python objects that hold a work, a handle or a store. They are TorchScript's where torch has
// it, so that scripts take them, and otherwise our own.
#pragma once

#include <any>
#include <tuple>

#include "dist_c10d/process_group.h"
#include "dist_c10d/store.h"
#include "extension.h"

namespace dist_c10d::python {

template <class T>
struct Wrapping {
  py::object (*wrap)(T value);
  /// Null if the object holds no `T`.
  const T* (*unwrap)(py::handle object);
};

using Wrappings = std::tuple<Wrapping<Work>, Wrapping<ProcessGroup>, Wrapping<Store>>;

/// The name of a capsule that points to `Wrappings`.
inline constexpr const char* kWrappingsCapsule = "dist_c10d.Wrappings";

/// Those in use.
const Wrappings& wrappings();
/// Whether they are TorchScript's.
bool has_torchscript();

/// What one of our own objects holds. Null for any other object.
std::any* contents_of(py::handle object);

template <class T>
const T* unwrap_own(py::handle object) {
  return std::any_cast<T>(contents_of(object));
}

void bind_objects(py::module_& module);

}  // namespace dist_c10d::python
