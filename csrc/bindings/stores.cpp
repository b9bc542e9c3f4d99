// The store classes. TorchScript has no subtyping, so each has all the methods.
#include <ATen/ops/empty.h>

#include <nlohmann/json.hpp>

#include "bindings/define.h"

namespace dist_c10d::bindings {
namespace {

/// Python takes only UTF-8, and so does JSON.
std::string as_text(std::string value, Text key) try {
  std::ignore = nlohmann::json(value).dump();
  return value;
} catch (const nlohmann::json::type_error&) {
  throw InvalidArgument("the value of ", quote(key), " is not UTF-8 text; use get_bytes");
}

void set_bytes(const Store& store, Text key, const at::Tensor& value) {
  if (value.scalar_type() != at::kByte || value.layout() != at::kStrided) {
    throw InvalidArgument("set_bytes takes a dense uint8 tensor, not ", value.toString());
  }
  const at::Tensor dense = value.cpu().contiguous();
  const auto* data = dense.const_data_ptr<uint8_t>();
  store.set(key, std::string(data, data + dense.numel()));
}

at::Tensor get_bytes(const Store& store, Text key) {
  const std::string value = store.get(key);
  const at::Tensor bytes = at::empty({std::ssize(value)}, at::kByte);
  std::ranges::copy(value, bytes.mutable_data_ptr<uint8_t>());
  return bytes;
}

Definer store_class(Definitions& table, const char* name) {
  return Definer{table, Kind::Method, name}
      .add("set(str key, str value) -> NoneType", &Store::set)
      .add("get(str key) -> str",
           [](const Store& self, Text key) { return as_text(self.get(key), key); })
      .add("set_bytes(str key, Tensor value) -> NoneType", &set_bytes)
      .add("get_bytes(str key) -> Tensor", &get_bytes)
      .add("add(str key, int amount) -> int", &Store::add)
      .add("compare_set(str key, str expected, str desired) -> str",
           [](const Store& self, Text key, Text expected, Text desired) {
             return as_text(self.compare_set(key, expected, desired), key);
           })
      .add("wait(str[] keys, int timeout_ms=0) -> NoneType", &Store::wait)
      .add("check(str[] keys) -> bool", &Store::check)
      .add("delete_key(str key) -> bool", &Store::delete_key)
      .add("num_keys() -> int", &Store::num_keys)
      .add("as_store() -> Store", [](const Store& self) { return self; });
}

}  // namespace

void define_stores(Definitions& table) {
  store_class(table, "Store");
  store_class(table, "HashStore").add_constructor("__init__() -> NoneType", []() -> Store {
    return HashStore();
  });
  store_class(table, "FileStore")
      .add_constructor("__init__(str path, int num_workers=-1) -> NoneType",
                       [](Text path, int64_t users) -> Store { return FileStore(path, users); });
  store_class(table, "PrefixStore")
      .add_constructor(
          "__init__(str prefix, AnyStore store) -> NoneType",
          [](Text prefix, const Store& store) -> Store { return PrefixStore(prefix, store); });
  // The master does not wait for `world_size` clients: rendezvous does that, and names the missing.
  store_class(table, "TCPStore")
      .add_constructor(
          "__init__(str host, int port, int world_size=-1, bool is_master=False, "
          "int timeout=0) -> NoneType",
          [](Text host, int64_t port, int64_t /*world_size*/, bool is_master,
             Duration timeout) -> Store { return TCPStore(host, port, {is_master, timeout}); })
      .add("port() -> int", &TCPStore::port_of);
}

}  // namespace dist_c10d::bindings
