// Between the interpreter's values and the library's types.
#pragma once

#include <ATen/core/ivalue.h>

#include <type_traits>
#include <utility>

#include "bindings/arguments.h"

namespace dist_c10d::torchbind {

/// What a torchbind object holds.
template <class T>
struct Bound : torch::CustomClassHolder {
  explicit Bound(T value) : value(std::move(value)) {}
  T value;
};

/// Torchbind has no subtyping, so each class that holds a store or a handle needs a C++ type of its
/// own.
template <class Kind>
struct BoundAs : Bound<bindings::Held<Kind>> {
  using Bound<bindings::Held<Kind>>::Bound;
};

/// The holder of the class whose objects are made from a `T`.
template <class T>
using Holder = std::conditional_t<std::is_same_v<T, bindings::Held<T>>, Bound<T>, BoundAs<T>>;

template <class T>
const T& unbind(const c10::IValue& object) {
  const c10::IValue& holder = object.toObjectRef().getSlot(0);
  if (!holder.isCapsule())
    throw InvalidArgument("this ", object.type()->repr_str(), " was never initialised");
  return static_cast<const Bound<T>*>(
             static_cast<const c10::intrusive_ptr_target*>(holder.internalToPointer()))
      ->value;
}

template <class T>
struct Convert {
  static T from(const c10::IValue& value) { return value.to<T>(); }
  static c10::IValue to(const T& value) { return c10::IValue(value); }
};

template <class T>
struct ConvertBound {
  static const T& from(const c10::IValue& value) { return unbind<T>(value); }
  static c10::IValue to(T value) { return c10::make_intrusive<Bound<T>>(std::move(value)); }
};

template <>
struct Convert<Work> : ConvertBound<Work> {};
template <>
struct Convert<Store> : ConvertBound<Store> {};
template <>
struct Convert<bindings::NcclOptions> : ConvertBound<bindings::NcclOptions> {};

template <>
struct Convert<ProcessGroup> : ConvertBound<ProcessGroup> {
  static ProcessGroup from(const c10::IValue& value) {
    if (value.isNone()) return {};
    return value.isString() ? ProcessGroup(value.toStringRef()) : unbind<ProcessGroup>(value);
  }
};

template <>
struct Convert<at::Tensor> {
  static const at::Tensor& from(const c10::IValue& value) { return value.toTensor(); }
  static c10::IValue to(at::Tensor value) { return value; }
};

template <>
struct Convert<std::string> {
  static const std::string& from(const c10::IValue& value) { return value.toStringRef(); }
  static c10::IValue to(std::string value) { return value; }
};

template <>
struct Convert<Duration> {
  static Duration from(const c10::IValue& value) { return Duration(value.toInt()); }
};

/// Ranks.
template <>
struct Convert<int> {
  static int from(const c10::IValue& value) { return bindings::narrow_rank(value.toInt()); }
  static c10::IValue to(int value) { return value; }
};

template <class T>
struct Convert<std::optional<T>> {
  static std::optional<T> from(const c10::IValue& value) {
    return value.isNone() ? std::nullopt : std::optional<T>(Convert<T>::from(value));
  }
  static c10::IValue to(std::optional<T> value) {
    return value ? Convert<T>::to(*std::move(value)) : c10::IValue();
  }
};

/// An optional list that is None is an empty one.
template <class T>
struct Convert<std::vector<T>> {
  static std::vector<T> from(const c10::IValue& value) {
    std::vector<T> items;
    if (value.isNone()) return items;
    items.reserve(value.toListRef().size());
    for (const c10::IValue& item : value.toListRef()) items.push_back(Convert<T>::from(item));
    return items;
  }
  static c10::IValue to(const std::vector<T>& items) {
    using Item = std::conditional_t<std::is_same_v<T, int>, int64_t, T>;
    return std::vector<Item>(items.begin(), items.end());
  }
};

template <>
inline c10::IValue Convert<std::vector<Work>>::to(const std::vector<Work>& items) {
  c10::List<c10::intrusive_ptr<Bound<Work>>> list;
  for (const Work& work : items) list.push_back(c10::make_intrusive<Bound<Work>>(work));
  return list;
}

template <>
struct Convert<bindings::Named<int64_t>> {
  static bindings::Named<int64_t> from(const c10::IValue& value) {
    bindings::Named<int64_t> items;
    for (const auto& item : value.toGenericDict())
      items.emplace_back(item.key().toStringRef(), item.value().toInt());
    return items;
  }
  static c10::IValue to(const bindings::Named<int64_t>& items) {
    c10::Dict<std::string, int64_t> dict;
    for (const auto& [name, number] : items) dict.insert(name, number);
    return dict;
  }
};

template <>
struct Convert<bindings::Named<ProcessGroup>> {
  static c10::IValue to(const bindings::Named<ProcessGroup>& items) {
    c10::Dict<std::string, c10::intrusive_ptr<Bound<ProcessGroup>>> dict;
    for (const auto& [name, group] : items)
      dict.insert(name, c10::make_intrusive<Bound<ProcessGroup>>(group));
    return dict;
  }
};

template <>
struct Convert<bindings::Message> {
  static bindings::Message from(const c10::IValue& value) {
    const std::vector<c10::IValue> fields = value.toTupleRef().elements().vec();
    return {fields[0].toStringRef(),
            fields[1].toTensor(),
            fields[2].toOptional<int64_t>(),
            Convert<ProcessGroup>::from(fields[3]),
            fields[4].toInt(),
            fields[5].toOptional<int64_t>()};
  }
};

/// The result of an initializer.
template <class T>
struct Convert<c10::intrusive_ptr<Bound<T>>> {
  static c10::IValue to(c10::intrusive_ptr<Bound<T>> holder) {
    return c10::IValue::make_capsule(std::move(holder));
  }
};

template <class T>
c10::intrusive_ptr<Bound<bindings::Held<T>>> hold(T value) {
  return c10::make_intrusive<Holder<T>>(std::move(value));
}

}  // namespace dist_c10d::torchbind
