// Between Python's values and the interpreter-neutral ones that the core's definitions take. Our
// objects are TorchScript's where torch has it, so that scripts take them, and otherwise plain
// ones.
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/jit/python/pybind_utils.h>
#include <torch/csrc/jit/python/python_custom_class.h>

#include <variant>

#include "extension.h"

namespace dist_c10d::python {
namespace {

using c10::IValue;

/// The `contents` of a plain object.
struct Contents {
  IValue object;
};

/// Makes a plain object from its class's name and its contents. Null where torch has TorchScript.
py::handle make_plain;

/// A torchbind object, under a subclass of `torch.ScriptObject` that can have methods of its own.
template <class T>
struct ScriptObjectOf : torch::jit::Object {
  using Object::Object;
};

template <class T>
void add_class(py::module_& module, const char* name) {
  py::class_<ScriptObjectOf<T>, torch::jit::Object> subclass(module, name);
  // Unless Python says otherwise, its objects are pickled as plain `torch.ScriptObject`s.
  subclass.def("__reduce_ex__", [](torch::jit::Object self, int protocol) {
    return py::cast(std::move(self)).attr("__reduce_ex__")(protocol);
  });
  // pickle insists that `__class__` is what it names. Setting that would change the metaclass.
  auto* type = reinterpret_cast<PyTypeObject*>(subclass.ptr());
  py::handle(type->tp_dict)["__class__"] = py::type::of<torch::jit::Object>();
  PyType_Modified(type);
}

/// A class of `torch.classes.dist_c10d`, whose objects are made as `ScriptObjectOf<T>`.
template <class T>
struct ScriptClassOf : torch::jit::ScriptClass {
  explicit ScriptClassOf(const std::string& name)
      : ScriptClass({nullptr, bindings::classes().at(name)}) {}
};

template <class T>
void add_constructor(py::module_& module, const char* name) {
  py::class_<ScriptClassOf<T>, torch::jit::ScriptClass>(module, name)
      .def(py::init<std::string>())
      .def("__call__", [](py::handle self, const py::args& args, const py::kwargs& kwargs) {
        const py::object plain =
            py::type::of<torch::jit::ScriptClass>().attr("__call__")(self, *args, **kwargs);
        return ScriptObjectOf<T>(plain.cast<torch::jit::Object>()._ivalue());
      });
}

/// Returns the subclasses, as a module's attributes.
py::module_ use_torchscript() {
  py::module_ module = py::module_::import("dist_c10d._C").def_submodule("script");
  add_class<Work>(module, "Work");
  add_class<ProcessGroup>(module, "ProcessGroup");
  add_class<std::monostate>(module, "frontend");
  add_constructor<ProcessGroup>(module, "ProcessGroupClass");
  add_constructor<std::monostate>(module, "FrontendClass");
  return module;
}

int64_t to_integer(py::handle object) {
  const int64_t value = PyLong_AsLongLong(object.ptr());
  if (value != -1 || PyErr_Occurred() == nullptr) return value;
  if (PyErr_ExceptionMatches(PyExc_Exception) == 0) throw py::error_already_set();
  PyErr_Clear();
  throw bindings::WrongType();
}

template <class T>
T cast_exactly(py::handle object) {
  py::detail::make_caster<T> caster;
  if (!caster.load(object, /*convert=*/false)) throw bindings::WrongType();
  return py::detail::cast_op<T>(std::move(caster));
}

/// A list's or a tuple's.
IValue from_items(py::handle sequence, int depth) {
  const c10::impl::GenericList items(c10::AnyType::get());
  items.reserve(Py_SIZE(sequence.ptr()));
  // An item's `__index__` may change the list.
  for (Py_ssize_t i = 0; i < Py_SIZE(sequence.ptr()); ++i) {
    const auto item =
        py::reinterpret_borrow<py::object>(PySequence_Fast_GET_ITEM(sequence.ptr(), i));
    // The `op` of a `P2POp` may be the function of that name.
    items.push_back(
        from_python(PyFunction_Check(item.ptr()) ? item.attr("__name__") : item, depth + 1));
  }
  return items;
}

}  // namespace

IValue from_python(py::handle object, int depth) {
  PyObject* const pointer = object.ptr();
  if (THPVariable_CheckExact(pointer)) return THPVariable_Unpack(pointer);
  if (object.is_none()) return {};
  if (PyLong_Check(pointer)) return to_integer(object);
  if (PyUnicode_Check(pointer) || PyBytes_Check(pointer)) return cast_exactly<std::string>(object);
  // No parameter has more than lists of lists, and a list may hold itself.
  if (depth > 2) throw bindings::WrongType();
  if (PyList_Check(pointer) || PyTuple_Check(pointer)) return from_items(object, depth);
  if (PyDict_Check(pointer)) {
    const c10::impl::GenericDict dict(c10::StringType::get(), c10::AnyType::get());
    for (const auto& [key, item] : py::reinterpret_borrow<py::dict>(object))
      dict.insert(cast_exactly<std::string>(key), from_python(item, depth + 1));
    return dict;
  }
  if (!make_plain) {
    // Finding the type anew would take a good part of a small call's time.
    static const auto* const type = py::detail::get_type_info(typeid(torch::jit::Object));
    py::detail::type_caster_generic script(type);
    if (script.load(object, /*convert=*/false))
      return static_cast<const torch::jit::Object*>(script.value)->_ivalue();
  }
  if (THPVariable_Check(pointer)) {
    // A subclass may have a `__torch_function__`, which expects to see TorchScript's op.
    if (!make_plain) throw bindings::WrongType();
    return THPVariable_Unpack(pointer);
  }
  if (PyIndex_Check(pointer) != 0) return to_integer(object);
  return cast_exactly<const Contents&>(py::getattr(object, "contents", object)).object;
}

py::object to_python(IValue value) {
  if (value.isNone()) return py::none();
  if (value.isBool()) return py::bool_(value.toBool());
  if (value.isTensor()) return py::cast(std::move(value).toTensor());
  if (value.isList()) {
    py::list list;
    for (const IValue& item : value.toListRef()) list.append(to_python(item));
    return list;
  }
  if (value.isGenericDict()) {
    py::dict dict;
    for (const auto& entry : value.toGenericDict())
      dict[to_python(entry.key())] = to_python(entry.value());
    return dict;
  }
  if (!value.isObject()) return torch::jit::toPyObject(std::move(value));

  static const c10::ClassTypePtr& work = bindings::classes().at("Work");
  static const c10::ClassTypePtr& handle = bindings::classes().at("ProcessGroup");
  auto object = std::move(value).toObject();
  const c10::ClassTypePtr type = object->type();
  if (make_plain) return make_plain(type->name()->name(), Contents{std::move(object)});
  if (type.get() == work.get()) return py::cast(ScriptObjectOf<Work>(std::move(object)));
  if (type.get() == handle.get()) return py::cast(ScriptObjectOf<ProcessGroup>(std::move(object)));
  return py::cast(torch::jit::Object(std::move(object)));
}

void bind_values(py::module_& module) {
  module.def("use_torchscript", use_torchscript);
  module.def("use_plain_objects", [](py::function make) { make_plain = make.release(); });
  py::class_<Contents>(module, "Contents").def(py::init([](const std::string& name) {
    return Contents{c10::ivalue::Object::create(bindings::classes().at(name), 1)};
  }));
}

}  // namespace dist_c10d::python
