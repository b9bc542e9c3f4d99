// What Python needs of torchbind/. It is a module of its own, which is imported only where torch
// has TorchScript.
#include <torch/csrc/jit/api/object.h>
#include <torch/csrc/jit/python/python_custom_class.h>
#include <torch/custom_class.h>

#include <typeinfo>
#include <variant>

#include "dist_c10d/embedding.h"
#include "dist_c10d/load.h"
#include "objects.h"
#include "torchbind/convert.h"

namespace dist_c10d::python {
namespace {

using torchbind::Bound;

/// A torchbind object, under a subclass of `torch.ScriptObject` that can have methods of its own.
template <class T>
struct ScriptObjectOf : torch::jit::Object {
  using Object::Object;
};

template <class T, class Object = ScriptObjectOf<T>>
py::object wrap(T value) {
  return py::cast(Object(torchbind::Convert<T>::to(std::move(value)).toObject()));
}

template <class T>
const T* unwrap(py::handle object) {
  py::detail::make_caster<torch::jit::Object> caster;
  if (!caster.load(object, /*convert=*/false)) return nullptr;
  const auto& slots = py::detail::cast_op<torch::jit::Object&>(caster)._ivalue()->slots();
  if (slots.empty() || !slots[0].isCapsule()) return nullptr;
  const auto* holder = static_cast<const c10::intrusive_ptr_target*>(slots[0].internalToPointer());
  // Each kind of store is a store, but a `ProcessGroupNCCL` is no `ProcessGroup`.
  if (!std::is_same_v<T, Store> && typeid(*holder) != typeid(Bound<T>)) return nullptr;
  const auto* bound = dynamic_cast<const Bound<T>*>(holder);
  return bound == nullptr ? nullptr : &bound->value;
}

const Wrappings kScriptObjects{{wrap<Work>, unwrap<Work>},
                               {wrap<ProcessGroup>, unwrap<ProcessGroup>},
                               {wrap<Store, torch::jit::Object>, unwrap<Store>}};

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
  ScriptClassOf()
      : ScriptClass({nullptr, c10::getCustomClassType<c10::intrusive_ptr<Bound<T>>>()}) {}
};

template <class T>
void add_constructor(py::module_& module, const char* name) {
  py::class_<ScriptClassOf<T>, torch::jit::ScriptClass>(module, name)
      .def(py::init())
      .def("__call__", [](py::handle self, const py::args& args, const py::kwargs& kwargs) {
        const py::object plain =
            py::type::of<torch::jit::ScriptClass>().attr("__call__")(self, *args, **kwargs);
        return ScriptObjectOf<T>(plain.cast<torch::jit::Object>()._ivalue());
      });
}

py::object load_examined(const std::string& source,
                         const std::map<std::string, std::string>& renames,
                         const py::function& load) {
  py::object model;
  embedding::load_examined(source, renames, [&] {
    try {
      model = load();
    } catch (const py::error_already_set& error) {
      if (error.matches(PyExc_Exception)) throw;
      throw embedding::Interrupt{std::current_exception()};
    }
  });
  rename_bare_groups(model.attr("_c").cast<const torch::jit::Module&>(), renames);
  return model;
}

}  // namespace

PYBIND11_MODULE(_C_torchscript, module) {
  add_class<Work>(module, "Work");
  add_class<ProcessGroup>(module, "ProcessGroup");
  add_class<std::monostate>(module, "frontend");
  add_constructor<ProcessGroup>(module, "ProcessGroupClass");
  add_constructor<std::monostate>(module, "FrontendClass");
  module.attr("wrappings") = py::capsule(&kScriptObjects, kWrappingsCapsule);
  module.def("load_examined", load_examined);
}

}  // namespace dist_c10d::python
