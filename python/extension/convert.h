// Between Python's values and the library's types. What `from` returns borrows nothing from Python,
// so it can be used without the GIL.
#pragma once

#include <torch/csrc/autograd/python_variable.h>

#include "bindings/arguments.h"
#include "function.h"
#include "objects.h"

namespace dist_c10d::python {

inline void expect(bool is_right_type) {
  if (!is_right_type) throw WrongType();
}

template <class T>
struct Convert {
  static py::object to(T value) { return py::cast(std::move(value)); }
};

template <class T>
struct ConvertWrapped {
  static T from(py::handle object) {
    const T* value = std::get<Wrapping<T>>(wrappings()).unwrap(object);
    expect(value != nullptr);
    return *value;
  }
  static py::object to(T value) {
    return std::get<Wrapping<T>>(wrappings()).wrap(std::move(value));
  }
};

template <>
struct Convert<Work> : ConvertWrapped<Work> {};
template <>
struct Convert<Store> : ConvertWrapped<Store> {};

template <>
struct Convert<bindings::NcclOptions> {
  static bindings::NcclOptions from(py::handle object) {
    const auto* options = unwrap_own<bindings::NcclOptions>(object);
    expect(options != nullptr);
    return *options;
  }
};

/// A copy, since libtorch takes the GIL whenever a tensor that Python knows gains its second
/// reference or loses it.
template <>
struct Convert<at::Tensor> {
  static at::Tensor from(py::handle object) {
    // A subclass may have a `__torch_function__`, which expects to see TorchScript's op.
    expect(has_torchscript() ? THPVariable_CheckExact(object.ptr())
                             : THPVariable_Check(object.ptr()));
    return THPVariable_Unpack(object.ptr());
  }
  static py::object to(const at::Tensor& value) { return py::cast(value); }
};

template <>
struct Convert<int64_t> {
  static int64_t from(py::handle object) {
    expect(PyIndex_Check(object.ptr()) != 0);
    const int64_t value = PyLong_AsLongLong(object.ptr());
    if (value == -1 && PyErr_Occurred() != nullptr) {
      if (PyErr_ExceptionMatches(PyExc_Exception) == 0) throw py::error_already_set();
      PyErr_Clear();
      throw WrongType();
    }
    return value;
  }
  static py::object to(int64_t value) { return py::int_(value); }
};

/// Ranks.
template <>
struct Convert<int> : Convert<int64_t> {
  static int from(py::handle object) {
    return bindings::narrow_rank(Convert<int64_t>::from(object));
  }
};

template <>
struct Convert<bool> {
  static bool from(py::handle object) { return Convert<int64_t>::from(object) != 0; }
  static py::object to(bool value) { return py::bool_(value); }
};

template <>
struct Convert<Duration> {
  static Duration from(py::handle object) { return Duration(Convert<int64_t>::from(object)); }
};

template <>
struct Convert<std::string> {
  static std::string from(py::handle object) {
    py::detail::make_caster<std::string> text;
    expect(text.load(object, /*convert=*/false));
    return py::detail::cast_op<std::string>(std::move(text));
  }
  static py::object to(const std::string& value) { return py::str(value); }
};

template <>
struct Convert<ProcessGroup> : ConvertWrapped<ProcessGroup> {
  static ProcessGroup from(py::handle object) {
    if (object.is_none()) return {};
    if (PyUnicode_Check(object.ptr())) return Convert<std::string>::from(object);
    return ConvertWrapped::from(object);
  }
};

template <class T>
struct Convert<std::optional<T>> {
  static std::optional<T> from(py::handle object) {
    return object.is_none() ? std::nullopt : std::optional<T>(Convert<T>::from(object));
  }
  static py::object to(std::optional<T> value) {
    return value ? Convert<T>::to(*std::move(value)) : py::none();
  }
};

/// An optional list that is None is an empty one.
template <class T>
struct Convert<std::vector<T>> {
  static std::vector<T> from(py::handle object) {
    std::vector<T> items;
    if (object.is_none()) return items;
    expect(PyList_Check(object.ptr()) || PyTuple_Check(object.ptr()));
    items.reserve(Py_SIZE(object.ptr()));
    // An item's `__index__` may change the list.
    for (Py_ssize_t i = 0; i < Py_SIZE(object.ptr()); ++i) {
      const auto item =
          py::reinterpret_borrow<py::object>(PySequence_Fast_GET_ITEM(object.ptr(), i));
      expect(!item.is_none());
      items.push_back(Convert<T>::from(item));
    }
    return items;
  }
  static py::object to(const std::vector<T>& items) {
    py::list list;
    for (const T& item : items) list.append(Convert<T>::to(item));
    return list;
  }
};

template <class T>
struct Convert<bindings::Named<T>> {
  static bindings::Named<T> from(py::handle object) {
    expect(PyDict_Check(object.ptr()));
    bindings::Named<T> items;
    for (const auto& [name, item] : py::reinterpret_borrow<py::dict>(object))
      items.emplace_back(Convert<std::string>::from(name), Convert<T>::from(item));
    return items;
  }
  static py::object to(const bindings::Named<T>& items) {
    py::dict dict;
    for (const auto& [name, item] : items) dict[py::str(name)] = Convert<T>::to(item);
    return dict;
  }
};

template <>
struct Convert<bindings::Message> {
  static bindings::Message from(py::handle object) {
    expect(PyTuple_Check(object.ptr()) && Py_SIZE(object.ptr()) == 6);
    const auto field = [&](int index) -> py::handle {
      return PyTuple_GetItem(object.ptr(), index);
    };
    return {Convert<std::string>::from(py::getattr(field(0), "__name__", field(0))),
            Convert<at::Tensor>::from(field(1)),
            Convert<bindings::MaybeInt>::from(field(2)),
            Convert<ProcessGroup>::from(field(3)),
            Convert<int64_t>::from(field(4)),
            Convert<bindings::MaybeInt>::from(field(5))};
  }
};

template <>
struct Convert<c10::intrusive_ptr<c10::ivalue::Future>> {
  static py::object to(c10::intrusive_ptr<c10::ivalue::Future> future);
};

}  // namespace dist_c10d::python
