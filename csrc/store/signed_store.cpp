#include "store/signed_store.h"

#include <algorithm>

namespace dist_c10d {
namespace {

struct Version {
  /// Tells this process's change from an equal one of another's.
  uint64_t nonce = random_id();
  std::vector<int> ranks;

  static void fields(auto& self, auto& visit) { visit(self.nonce, self.ranks); }
};

class ConcealedStore final : public StoreBackend {
 public:
  explicit ConcealedStore(SignedStore store) : store_(std::move(store)) {}

  void set(const std::string& name, const std::string& value) override {
    store_.set(name, conceal(name, value));
  }
  std::string compare_set(const std::string& name, const std::string& expected,
                          const std::string& desired) override {
    const auto stored = store_.compare_set(name, expected.empty() ? "" : conceal(name, expected),
                                           conceal(name, desired));
    return stored ? mask(stored->substr(0, Key::kBytes), stored->substr(Key::kBytes)) : expected;
  }
  int64_t add(const std::string& name, int64_t amount) override {
    return PrefixStore("counters", store_.unsigned_view()).add(name, amount);
  }
  bool check(const std::vector<std::string>& names) override {
    return std::ranges::all_of(names, [&](auto& name) { return store_.peek(name).has_value(); });
  }
  bool delete_key(const std::string& name) override { return store_.erase(name); }
  int64_t num_keys() override { return store_.unsigned_view().num_keys(); }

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
  std::string conceal(const std::string& name, const std::string& value) const {
    const std::string nonce = store_.key().sign("nonce", name, value);
    return nonce + mask(nonce, value);
  }

  SignedStore store_;
};

}  // namespace

std::string SignedStore::sign(const std::string& name, const std::string& value) const {
  return key_.sign("value", name, value) + value;
}

std::optional<std::string> SignedStore::verify(const std::string& name,
                                               const std::string& stored) const {
  if (stored.size() < Key::kBytes) return std::nullopt;
  std::string value = stored.substr(Key::kBytes);
  if (!key_.has_signed(stored.substr(0, Key::kBytes), "value", name, value)) return std::nullopt;
  return value;
}

void SignedStore::set(const std::string& name, const std::string& value) const {
  store_.set(name, sign(name, value));
}

std::optional<std::string> SignedStore::peek(const std::string& name) const {
  return verify(name, dist_c10d::peek(store_, name).value_or(""));
}

std::optional<std::string> SignedStore::compare_set(const std::string& name,
                                                    const std::string& expected,
                                                    const std::string& desired) const {
  const std::string replacement = sign(name, desired);
  if (!expected.empty()) {
    // A store answers with what was expected if there is no value.
    const std::string signed_expected = sign(name, expected);
    const std::string stored = store_.compare_set(name, signed_expected, replacement);
    return stored == signed_expected && stored != replacement ? std::nullopt : verify(name, stored);
  }
  const std::string stored = store_.compare_set(name, "", replacement);
  if (auto value = verify(name, stored)) return value;
  return verify(name, store_.compare_set(name, stored, replacement));
}

std::vector<int> amend_rank_list(const SignedStore& store, const std::string& name,
                                 const std::function<void(std::vector<int>&)>& amend) {
  for (std::optional<std::string> seen;;) {
    while (!seen) seen = store.compare_set(name, "", encode(Version()));
    const std::vector<int> before = decode<Version>(*seen).ranks;
    Version next{.ranks = before};
    amend(next.ranks);
    if (next.ranks != before) {
      seen = store.compare_set(name, *seen, encode(next));
      if (seen != encode(next)) continue;
    }
    return next.ranks;
  }
}

Store concealed(const SignedStore& store, Duration timeout) {
  const std::string& description = store.unsigned_view().connection().description();
  return Store(make_shared_unless_forked<StoreConnection>(std::make_shared<ConcealedStore>(store),
                                                          description))
      .with_timeout(timeout);
}

}  // namespace dist_c10d
