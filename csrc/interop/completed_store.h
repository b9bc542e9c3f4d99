#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

namespace dist_c10d {

/// A foreign store, with `compareSet` and `deleteKey` made from its other methods if it lacks
/// either. Stock Gloo needs neither, so stores that are written in Python seldom have them.
/// One thread at a time may use it.
class CompletedStore final : public c10d::Store {
 public:
  using Value = std::vector<uint8_t>;
  using Keys = std::vector<std::string>;

  /// `owner` is kept for as long as `store` is.
  CompletedStore(c10::intrusive_ptr<c10d::Store> store, std::shared_ptr<void> owner)
      : owner_(std::move(owner)), store_(std::move(store)) {}

  c10::intrusive_ptr<c10d::Store> clone() override;
  void set(const std::string& key, const Value& value) override { store_->set(key, value); }
  Value get(const std::string& key) override { return store_->get(key); }
  int64_t getNumKeys() override { return store_->getNumKeys(); }
  void wait(const Keys& keys) override { store_->wait(keys); }
  void wait(const Keys& keys, const std::chrono::milliseconds& timeout) override {
    store_->wait(keys, timeout);
  }

  int64_t add(const std::string& key, int64_t amount) override;
  bool check(const Keys& keys) override;
  Value compareSet(const std::string& key, const Value& expected, const Value& desired) override;
  bool deleteKey(const std::string& key) override;

 private:
  /// Asks the store the first time, which may block as any request may.
  bool is_complete();
  std::optional<Value> find(const std::string& key);
  bool is_deleted(const std::string& key);
  /// Runs `change` while no other process runs one for this key.
  void exclusively(const std::string& key, const std::function<void()>& change);

  const std::shared_ptr<void> owner_;
  const c10::intrusive_ptr<c10d::Store> store_;
  std::optional<bool> is_complete_;
};

}  // namespace dist_c10d
