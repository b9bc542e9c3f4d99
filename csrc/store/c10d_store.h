// Between our stores and libtorch's.
#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "store/connection.h"

namespace dist_c10d {

inline std::string to_text(const std::vector<uint8_t>& value) {
  return {value.begin(), value.end()};
}
inline std::vector<uint8_t> to_value(const std::string& text) { return {text.begin(), text.end()}; }

/// `companion` is kept for as long as `store` is.
std::shared_ptr<StoreConnection> connection_to(c10::intrusive_ptr<c10d::Store> store,
                                               std::string description,
                                               std::optional<Endpoint> endpoint = {},
                                               std::shared_ptr<void> companion = {});

/// Where `store` is, if it is a `c10d::TCPStore` under any prefixes.
std::optional<Endpoint> endpoint_of(c10::intrusive_ptr<c10d::Store> store);

/// One of our stores for code that wants one of libtorch's, such as Gloo and NCCL.
class StoreView : public c10d::Store {
 public:
  using Value = std::vector<uint8_t>;
  using Keys = std::vector<std::string>;

  StoreView(dist_c10d::Store store, Duration timeout)
      : c10d::Store(timeout), store_(std::move(store)) {}

  c10::intrusive_ptr<c10d::Store> clone() override {
    return c10::make_intrusive<StoreView>(store_, timeout_);
  }
  void set(const std::string& key, const Value& value) override { store_.set(key, to_text(value)); }
  Value compareSet(const std::string& key, const Value& expected, const Value& desired) override {
    return to_value(store_.compare_set(key, to_text(expected), to_text(desired)));
  }
  Value get(const std::string& key) override {
    wait({key});
    return to_value(store_.get(key));
  }
  int64_t add(const std::string& key, int64_t amount) override { return store_.add(key, amount); }
  bool deleteKey(const std::string& key) override { return store_.delete_key(key); }
  bool check(const Keys& keys) override { return store_.check(keys); }
  int64_t getNumKeys() override { return store_.num_keys(); }
  void wait(const Keys& keys) override { wait(keys, timeout_); }
  void wait(const Keys& keys, const Duration& timeout) override {
    with_standard_exceptions([&] { store_.wait(keys, timeout > kNoTimeout ? timeout : kForever); });
  }

 private:
  dist_c10d::Store store_;
};

}  // namespace dist_c10d
