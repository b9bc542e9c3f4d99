#include "interop/completed_store.h"

#include <algorithm>

#include "base/text.h"
#include "base/waiting.h"
#include "dist_c10d/errors.h"
#include "store/c10d_store.h"

namespace dist_c10d {
namespace {

/// What a key holds once it is deleted from a store that cannot delete.
const CompletedStore::Value kTombstone = to_value("<deleted by dist_c10d>");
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

}  // namespace

c10::intrusive_ptr<c10d::Store> CompletedStore::clone() {
  return c10::make_intrusive<CompletedStore>(store_->clone(), owner_);
}

bool CompletedStore::is_complete() {
  if (!is_complete_) {
    is_complete_ = is_implemented([&] {
      store_->compareSet(kUnusedKey, "-", "-");
      store_->deleteKey(kUnusedKey);
    });
  }
  return *is_complete_;
}

bool CompletedStore::is_deleted(const std::string& key) {
  return !is_complete() && store_->check({key}) && store_->get(key) == kTombstone;
}

std::optional<CompletedStore::Value> CompletedStore::find(const std::string& key) {
  if (!store_->check({key})) return std::nullopt;
  Value value = store_->get(key);
  return value == kTombstone ? std::nullopt : std::optional(std::move(value));
}

void CompletedStore::exclusively(const std::string& key, const std::function<void()>& change) {
  const int64_t ticket = store_->add(key + "/tickets", 1);
  const auto is_our_turn = [&] { return store_->add(key + "/served", 0) + 1 == ticket; };
  if (!Deadline(timeout_).poll_until(is_our_turn))
    throw StoreError("another process did not finish changing the key ", quote(key));
  change();
  store_->add(key + "/served", 1);
}

int64_t CompletedStore::add(const std::string& key, int64_t amount) {
  if (is_deleted(key)) compareSet(key, {}, to_value("0"));
  return store_->add(key, amount);
}

bool CompletedStore::check(const Keys& keys) {
  return store_->check(keys) &&
         std::ranges::none_of(keys, [&](const std::string& key) { return is_deleted(key); });
}

CompletedStore::Value CompletedStore::compareSet(const std::string& key, const Value& expected,
                                                 const Value& desired) {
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

bool CompletedStore::deleteKey(const std::string& key) {
  if (is_complete()) return store_->deleteKey(key);
  const bool was_there = find(key).has_value();
  if (was_there) store_->set(key, kTombstone);
  return was_there;
}

}  // namespace dist_c10d
