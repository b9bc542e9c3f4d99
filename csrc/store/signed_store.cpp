#include "store/signed_store.h"

namespace dist_c10d {

std::optional<std::string> peek(const Store& store, const std::string& name) {
  const std::string absent = "-";
  const std::string value = store.compare_set(name, absent, absent);
  return value == absent || value.empty() ? std::nullopt : std::optional(value);
}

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

}  // namespace dist_c10d
