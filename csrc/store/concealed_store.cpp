#include "store/concealed_store.h"

#include "base/text.h"
#include "store/c10d_store.h"

namespace dist_c10d {
namespace {

class ConcealedStore final : public c10d::Store {
 public:
  using Value = StoreView::Value;
  using Keys = StoreView::Keys;

  explicit ConcealedStore(SignedStore store) : store_(std::move(store)) {}

  c10::intrusive_ptr<c10d::Store> clone() override {
    return c10::make_intrusive<ConcealedStore>(store_);
  }
  void set(const std::string& name, const Value& value) override {
    store_.set(name, conceal(name, value));
  }
  Value compareSet(const std::string& name, const Value& expected, const Value& desired) override {
    const auto stored = store_.compare_set(name, expected.empty() ? "" : conceal(name, expected),
                                           conceal(name, desired));
    return stored ? reveal(*stored) : expected;
  }
  Value get(const std::string& name) override {
    if (const auto stored = store_.peek(name)) return reveal(*stored);
    throw std::runtime_error("it lacks " + quote(name));
  }
  int64_t add(const std::string& name, int64_t amount) override {
    return PrefixStore("counters", store_.unsigned_view()).add(name, amount);
  }
  bool deleteKey(const std::string& name) override { return store_.erase(name); }
  bool check(const Keys& names) override {
    return std::ranges::all_of(names, [&](auto& name) { return store_.peek(name).has_value(); });
  }
  int64_t getNumKeys() override { return store_.unsigned_view().num_keys(); }
  void wait(const Keys& names) override {
    if (!check(names)) throw std::runtime_error("it lacks one of " + join(names));
  }
  void wait(const Keys& names, const Duration& /*timeout*/) override { wait(names); }

 private:
  // HMAC in counter mode. As in SIV, the nonce follows from the value, so that the store can still
  // compare one with another.
  std::string mask(const std::string& nonce, std::string text) const {
    for (size_t start = 0; start < text.size(); start += Key::kBytes) {
      const std::string pad = store_.key().sign("mask", nonce, start);
      for (size_t i = 0; i < pad.size() && start + i < text.size(); ++i) text[start + i] ^= pad[i];
    }
    return text;
  }
  std::string conceal(const std::string& name, const Value& value) const {
    const std::string nonce = store_.key().sign("nonce", name, to_text(value));
    return nonce + mask(nonce, to_text(value));
  }
  Value reveal(const std::string& stored) const {
    return to_value(mask(stored.substr(0, Key::kBytes), stored.substr(Key::kBytes)));
  }

  SignedStore store_;
};

}  // namespace

Store concealed(const SignedStore& store, Duration timeout) {
  const std::string& description = store.unsigned_view().connection().description();
  return Store(connection_to(c10::make_intrusive<ConcealedStore>(store), description))
      .with_timeout(timeout);
}

}  // namespace dist_c10d
