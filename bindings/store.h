// The store classes.
#pragma once

#include <ATen/ops/empty.h>

#include <algorithm>
#include <bit>

#include "bindings/arguments.h"

namespace dist_c10d::bindings {

using Keys = const std::vector<std::string>&;

/// Python cannot take any other string.
inline bool is_utf8(const std::string& text) {
  for (size_t at = 0; at < text.size();) {
    const auto lead = static_cast<uint8_t>(text[at++]);
    const int length = std::countl_one(lead);
    if (length == 0) continue;
    if (length == 1 || length > 4) return false;
    uint32_t code = lead & (0xff >> length);
    for (int i = 1; i < length; ++i, ++at) {
      if (at == text.size() || (text[at] & 0xc0) != 0x80) return false;
      code = code << 6 | (text[at] & 0x3f);
    }
    const uint32_t least = length == 2 ? 0x80 : length == 3 ? 0x800 : 0x10000;
    if (code < least || code > 0x10ffff || (code >= 0xd800 && code <= 0xdfff)) return false;
  }
  return true;
}

inline std::string as_text(std::string value, Text key) {
  if (!is_utf8(value))
    throw InvalidArgument("the value of \"", key, "\" is not UTF-8 text; use get_bytes");
  return value;
}

inline void set_bytes(const Store& store, Text key, const at::Tensor& value) {
  if (value.scalar_type() != at::kByte || value.layout() != at::kStrided) {
    throw InvalidArgument("set_bytes takes a dense uint8 tensor, not ", value.toString());
  }
  const at::Tensor dense = value.cpu().contiguous();
  const auto* data = dense.const_data_ptr<uint8_t>();
  store.set(key, std::string(data, data + dense.numel()));
}

inline at::Tensor get_bytes(const Store& store, Text key) {
  const std::string value = store.get(key);
  const at::Tensor bytes = at::empty({std::ssize(value)}, at::kByte);
  std::ranges::copy(value, bytes.mutable_data_ptr<uint8_t>());
  return bytes;
}

void bind_store_methods(const auto& store) {
  store
      .method("set(str key, str value) -> NoneType",
              [](const Store& self, Text key, Text value) { self.set(key, value); })
      .method("get(str key) -> str",
              [](const Store& self, Text key) { return as_text(self.get(key), key); })
      .method(
          "set_bytes(str key, Tensor value) -> NoneType",
          [](const Store& self, Text key, const at::Tensor& value) { set_bytes(self, key, value); })
      .method("get_bytes(str key) -> Tensor",
              [](const Store& self, Text key) { return get_bytes(self, key); })
      .method("add(str key, int amount) -> int",
              [](const Store& self, Text key, int64_t amount) { return self.add(key, amount); })
      .method("compare_set(str key, str expected, str desired) -> str",
              [](const Store& self, Text key, Text expected, Text desired) {
                return as_text(self.compare_set(key, expected, desired), key);
              })
      .method("wait(str[] keys, int timeout_ms=0) -> NoneType",
              [](const Store& self, Keys keys, Duration timeout) { self.wait(keys, timeout); })
      .method("check(str[] keys) -> bool",
              [](const Store& self, Keys keys) { return self.check(keys); })
      .method("delete_key(str key) -> bool",
              [](const Store& self, Text key) { return self.delete_key(key); })
      .method("num_keys() -> int", [](const Store& self) { return self.num_keys(); })
      .method("as_store() -> Store", [](const Store& self) { return self; });
}

template <class Class>
struct StoreClasses {
  Class store, file, hash, prefix, tcp;
};

template <class Class>
void bind_stores(const StoreClasses<Class>& classes) {
  for (const Class& store :
       {classes.store, classes.file, classes.hash, classes.prefix, classes.tcp}) {
    bind_store_methods(store);
  }
  classes.hash.initializer("__init__() -> NoneType", [] { return HashStore(); });
  classes.file.initializer(
      "__init__(str path, int num_workers=-1) -> NoneType",
      [](Text path, int64_t num_workers) { return FileStore(path, num_workers); });
  classes.prefix.initializer(
      "__init__(str prefix, AnyStore store) -> NoneType",
      [](Text prefix, const Store& store) { return PrefixStore(prefix, store); });
  // The master does not wait for `world_size` clients: rendezvous does that, and names the missing.
  classes.tcp
      .initializer(
          "__init__(str host, int port, int world_size=-1, bool is_master=False, "
          "int timeout=0) -> NoneType",
          [](Text host, int64_t port, int64_t /*world_size*/, bool is_master, Duration timeout) {
            return TCPStore(host, port, {is_master, timeout});
          })
      .method("port() -> int", [](const Store& self) { return TCPStore::port_of(self); });
}

}  // namespace dist_c10d::bindings
