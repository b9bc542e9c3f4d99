// Groups that are built on what c10d already has: one of its groups, or one of its stores.
#include <algorithm>

#include "base/limits.h"
#include "base/waiting.h"
#include "dist_c10d/interop.h"
#include "dist_c10d/torch_backend.h"
#include "frontend/init.h"
#include "store/c10d_store.h"

namespace dist_c10d {
namespace {

/// What a key holds once it is deleted from a store that cannot delete.
const std::vector<uint8_t> kTombstone = to_value("<deleted by dist_c10d>");
const std::string kUnusedKey = "dist_c10d.probe";

/// A method that is missing throws an assertion, a Python error or "not implemented", depending on
/// the store and on torch. A store that is out of reach throws one of c10d's errors.
bool is_implemented(const std::function<void()>& method) {
  try {
    method();
    return true;
  } catch (const c10::DistError&) {
    throw;
  } catch (const std::exception&) {
    return false;
  }
}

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

  c10::intrusive_ptr<c10d::Store> clone() override {
    return c10::make_intrusive<CompletedStore>(store_->clone(), owner_);
  }

  void set(const std::string& key, const Value& value) override { store_->set(key, value); }
  Value get(const std::string& key) override { return store_->get(key); }
  int64_t getNumKeys() override { return store_->getNumKeys(); }
  void wait(const Keys& keys) override { store_->wait(keys); }
  void wait(const Keys& keys, const std::chrono::milliseconds& timeout) override {
    store_->wait(keys, timeout);
  }

  int64_t add(const std::string& key, int64_t amount) override {
    if (is_deleted(key)) compareSet(key, {}, to_value("0"));
    return store_->add(key, amount);
  }

  bool check(const Keys& keys) override {
    return store_->check(keys) &&
           std::ranges::none_of(keys, [&](const std::string& key) { return is_deleted(key); });
  }

  Value compareSet(const std::string& key, const Value& expected, const Value& desired) override {
    if (is_complete()) return store_->compareSet(key, expected, desired);
    if (expected == desired && !expected.empty()) return find(key).value_or(expected);
    Value result;
    exclusively(key, [&] {
      const std::optional<Value> current = find(key);
      const bool matches = current.value_or(Value()) == expected;
      if (matches) store_->set(key, desired);
      result = matches ? desired : current.value_or(expected);
    });
    return result;
  }

  bool deleteKey(const std::string& key) override {
    if (is_complete()) return store_->deleteKey(key);
    const bool was_there = find(key).has_value();
    if (was_there) store_->set(key, kTombstone);
    return was_there;
  }

 private:
  /// Asks the store the first time, which may block as any request may.
  bool is_complete() {
    if (!is_complete_) {
      is_complete_ = is_implemented([&] {
        store_->compareSet(kUnusedKey, "-", "-");
        store_->deleteKey(kUnusedKey);
      });
    }
    return *is_complete_;
  }

  std::optional<Value> find(const std::string& key) {
    if (!store_->check({key})) return std::nullopt;
    Value value = store_->get(key);
    return value == kTombstone ? std::nullopt : std::optional(std::move(value));
  }

  bool is_deleted(const std::string& key) {
    return !is_complete() && store_->check({key}) && store_->get(key) == kTombstone;
  }

  /// Runs `change` while no other process runs one for this key.
  void exclusively(const std::string& key, const std::function<void()>& change) {
    const int64_t ticket = store_->add(key + "/tickets", 1);
    const auto is_our_turn = [&] { return store_->add(key + "/served", 0) + 1 == ticket; };
    if (!Deadline(timeout_).poll_until(is_our_turn))
      throw StoreError("another process did not finish changing the key ", quote(key));
    change();
    store_->add(key + "/served", 1);
  }

  const std::shared_ptr<void> owner_;
  const c10::intrusive_ptr<c10d::Store> store_;
  std::optional<bool> is_complete_;
};

}  // namespace

ProcessGroup adopt(const TorchGroup& group, const std::string& name, std::vector<int> ranks) {
  GroupSpec spec{.name = name, .backend = "auto", .timeout = kStandardTimeout};
  return Frontend::current().create(
      std::move(spec), [&](GroupSpec&, const Deadline&) { return connect_adopted(group, ranks); });
}

Store adopt_store(c10::intrusive_ptr<c10d::Store> store, std::shared_ptr<void> owner) {
  if (!store) throw InvalidArgument("there is no store");
  const auto endpoint = endpoint_of(store);
  auto completed = c10::make_intrusive<CompletedStore>(std::move(store), std::move(owner));
  return Store(connection_to(std::move(completed), "the c10d store", endpoint));
}

c10::intrusive_ptr<c10d::Backend> new_torch_backend(const c10::intrusive_ptr<c10d::Store>& store,
                                                    int rank, const std::vector<int>& ranks,
                                                    const std::string& name, Duration timeout) {
  const ProcessGroup group =
      create_on_store(adopt_store(store), rank, std::ssize(ranks), ranks,
                      {.name = name, .timeout = timeout}, Role::TorchBackend);
  return c10::make_intrusive<TorchBackend>(group, /*owns_group=*/true);
}

}  // namespace dist_c10d
