#include "store/c10d_store.h"

#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#include <utility>

namespace dist_c10d {
namespace {

class TorchStore final : public StoreBackend {
 public:
  TorchStore(c10::intrusive_ptr<c10d::Store> store, std::shared_ptr<void> companion)
      : store_(std::move(store)), companion_(std::move(companion)) {}

  void set(const std::string& key, const std::string& value) override {
    store_->set(key, value);
    // A TCP server does not acknowledge a set. Its answer to this shows that the value is there.
    store_->check({key});
  }
  std::string compare_set(const std::string& key, const std::string& expected,
                          const std::string& desired) override {
    return store_->compareSet(key, expected, desired);
  }
  int64_t add(const std::string& key, int64_t amount) override { return store_->add(key, amount); }
  bool check(const std::vector<std::string>& keys) override {
    // A TCP server drops a client that asks about 2^17 keys at once.
    constexpr int kMostKeysInRequest = 4096;
    for (auto first = keys.begin(); first != keys.end();) {
      const auto last = std::ranges::next(first, kMostKeysInRequest, keys.end());
      if (!store_->check({std::exchange(first, last), last})) return false;
    }
    return true;
  }
  bool delete_key(const std::string& key) override {
    // libtorch's FileStore claims to have deleted any key.
    return store_->check({key}) && store_->deleteKey(key);
  }
  int64_t num_keys() override { return store_->getNumKeys(); }

 private:
  const c10::intrusive_ptr<c10d::Store> store_;
  const std::shared_ptr<void> companion_;
};

}  // namespace

std::shared_ptr<StoreConnection> connection_to(c10::intrusive_ptr<c10d::Store> store,
                                               std::string description,
                                               std::optional<Endpoint> endpoint,
                                               std::shared_ptr<void> companion) {
  return make_shared_unless_forked<StoreConnection>(
      std::make_shared<TorchStore>(std::move(store), std::move(companion)), std::move(description),
      std::move(endpoint));
}

std::optional<Endpoint> endpoint_of(c10::intrusive_ptr<c10d::Store> store) {
  while (auto* prefixed = dynamic_cast<c10d::PrefixStore*>(store.get()))
    store = prefixed->getUnderlyingStore();
  const auto* tcp = dynamic_cast<const c10d::TCPStore*>(store.get());
  if (tcp == nullptr) return std::nullopt;
  return Endpoint{.host = tcp->getHost(), .port = tcp->getPort(), .is_adopted = true};
}

HashStore::HashStore()
    : Store(connection_to(c10::make_intrusive<c10d::HashStore>(), "the in-process store")) {}

}  // namespace dist_c10d
