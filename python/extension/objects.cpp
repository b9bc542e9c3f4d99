#include "objects.h"

#include <array>

namespace dist_c10d::python {
namespace {

/// The base of our own classes. It is empty until `__init__` or `__setstate__` has run.
struct Object {
  PyObject header;
  std::any contents;
};

PyTypeObject* object_class = nullptr;

template <class T>
PyTypeObject* class_of = nullptr;

PyObject* new_object(PyTypeObject* type, PyObject* /*args*/, PyObject* /*kwargs*/) {
  PyObject* object = type->tp_alloc(type, 0);
  if (object != nullptr) std::construct_at(&reinterpret_cast<Object*>(object)->contents);
  return object;
}

void delete_object(PyObject* object) {
  PyTypeObject* type = Py_TYPE(object);
  std::destroy_at(&reinterpret_cast<Object*>(object)->contents);
  type->tp_free(object);
  Py_DECREF(type);
}

/// The class is never freed.
PyTypeObject* add_class(py::module_& module, const char* qualified_name, PyTypeObject* base) {
  std::array<PyType_Slot, 3> slots{{{Py_tp_new, reinterpret_cast<void*>(new_object)},
                                    {Py_tp_dealloc, reinterpret_cast<void*>(delete_object)}}};
  PyType_Spec spec{qualified_name, sizeof(Object), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
                   slots.data()};
  const py::handle type = PyType_FromSpecWithBases(&spec, reinterpret_cast<PyObject*>(base));
  if (!type) throw py::error_already_set();
  module.attr(type.attr("__name__")) = type;
  return reinterpret_cast<PyTypeObject*>(type.ptr());
}

template <class T>
py::object wrap_own(T value) {
  auto object = py::reinterpret_steal<py::object>(new_object(class_of<T>, nullptr, nullptr));
  if (!object) throw py::error_already_set();
  *contents_of(object) = std::move(value);
  return object;
}

const Wrappings kOwn{{wrap_own<Work>, unwrap_own<Work>},
                     {wrap_own<ProcessGroup>, unwrap_own<ProcessGroup>},
                     {wrap_own<Store>, unwrap_own<Store>}};

const Wrappings* in_use = &kOwn;

void use_torchscript(const py::capsule& capsule) {
  const void* others = PyCapsule_GetPointer(capsule.ptr(), kWrappingsCapsule);
  if (others == nullptr) throw py::error_already_set();
  in_use = static_cast<const Wrappings*>(others);
}

}  // namespace

const Wrappings& wrappings() { return *in_use; }

bool has_torchscript() { return in_use != &kOwn; }

std::any* contents_of(py::handle object) {
  if (PyObject_TypeCheck(object.ptr(), object_class) == 0) return nullptr;
  return &reinterpret_cast<Object*>(object.ptr())->contents;
}

void bind_objects(py::module_& module) {
  object_class = add_class(module, "dist_c10d._C.Object", nullptr);
  class_of<Work> = add_class(module, "dist_c10d.Work", object_class);
  class_of<ProcessGroup> = add_class(module, "dist_c10d.ProcessGroup", object_class);
  class_of<Store> = add_class(module, "dist_c10d.Store", object_class);
  module.def("use_torchscript", use_torchscript);
}

}  // namespace dist_c10d::python
