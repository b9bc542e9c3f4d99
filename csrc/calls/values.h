// Between an interpreter's values and the library's types.
#pragma once

#include "dist_c10d/bindings.h"

namespace dist_c10d::bindings {

using c10::IValue;

/// What the one slot of an object holds.
template <class T>
struct Bound final : torch::CustomClassHolder {
  explicit Bound(T value) : value(std::move(value)) {}
  T value;
};

template <class T>
IValue capsule_of(T value) {
  return IValue::make_capsule(c10::make_intrusive<Bound<T>>(std::move(value)));
}

inline void expect_type(bool is_right) {
  if (!is_right) throw WrongType();
}

template <class T>
T& contents_of(const IValue& object) {
  expect_type(object.isObject());
  const std::vector<IValue>& slots = object.toObjectRef().slots();
  expect_type(!slots.empty());
  const IValue& slot = slots[0];
  if (slot.isNone()) throw InvalidArgument("this object was never initialised");
  expect_type(slot.isCapsule());
  auto* holder =
      static_cast<c10::intrusive_ptr_target*>(const_cast<void*>(slot.internalToPointer()));
  expect_type(typeid(*holder) == typeid(Bound<T>));
  return static_cast<Bound<T>*>(holder)->value;
}

template <class T, template <class...> class Template>
inline constexpr bool kIsA = false;
template <class... Items, template <class...> class Template>
inline constexpr bool kIsA<Template<Items...>, Template> = true;

/// Throws `WrongType`. A list that is None is an empty one, and an `int` is a rank.
template <class T>
decltype(auto) from_value(const IValue& value) {
  if constexpr (std::is_same_v<T, IValue>) {
    return value;
  } else if constexpr (std::is_same_v<T, at::Tensor>) {
    expect_type(value.isTensor());
    return value.toTensor();
  } else if constexpr (std::is_same_v<T, std::string>) {
    expect_type(value.isString());
    return value.toStringRef();
  } else if constexpr (std::is_same_v<T, ProcessGroup>) {
    return to_handle(value);
  } else if constexpr (std::is_same_v<T, bool>) {
    return value.isBool() ? value.toBool() : from_value<int64_t>(value) != 0;
  } else if constexpr (std::is_integral_v<T> || std::is_same_v<T, Duration>) {
    expect_type(value.isInt());
    if (std::is_same_v<T, int> && !std::in_range<int>(value.toInt()))
      throw InvalidArgument(value.toInt(), " is no rank");
    return static_cast<T>(value.toInt());
  } else if constexpr (kIsA<T, std::optional>) {
    return value.isNone() ? T() : T(from_value<typename T::value_type>(value));
  } else if constexpr (kIsA<T, std::vector>) {
    if (value.isNone()) return T();
    expect_type(value.isList());
    T items;
    const c10::ArrayRef<IValue> list = value.toListRef();
    items.reserve(list.size());
    for (const IValue& item : list) {
      expect_type(!item.isNone());
      items.push_back(from_value<typename T::value_type>(item));
    }
    return items;
  } else {
    return std::as_const(contents_of<T>(value));
  }
}

IValue to_value(Work work);
IValue to_value(const std::vector<Work>& works);
inline IValue to_value(std::vector<int> ranks) {
  return std::vector<int64_t>(ranks.begin(), ranks.end());
}
template <std::convertible_to<IValue> T>
IValue to_value(T value) {  // NOLINT(performance-unnecessary-value-param): not for every T.
  return IValue(std::move(value));
}

/// What `fn()` returns, or None.
IValue result_of(const auto& fn) {
  if constexpr (std::is_void_v<decltype(fn())>) {
    fn();
    return {};
  } else {
    return to_value(fn());
  }
}

}  // namespace dist_c10d::bindings
