#include "dist_c10d/store.h"

#include <algorithm>

#include "base/limits.h"
#include "base/text.h"
#include "dist_c10d/errors.h"
#include "store/c10d_store.h"

namespace dist_c10d {
namespace {

// A wait that has run out still asks the store what is missing.
constexpr Duration kLeastTimeToAnswer{500};

void check_size(const char* what, const std::string& text, size_t limit) {
  if (text.size() > limit) {
    throw InvalidArgument("a store ", what, " may have at most ", limit, " bytes, not ",
                          text.size());
  }
}

/// Prefixes end in a slash, so escaping it elsewhere keeps ("a", "b/c") apart from ("a/b", "c").
std::string escape(const std::string& part) {
  check_size("key", part, kMaxStoreKeyBytes);
  std::string escaped;
  for (const char c : part) {
    escaped += c == '/' ? "%2F" : c == '%' ? "%25" : std::string(1, c);
  }
  return escaped;
}

std::string flag(bool value) { return value ? "1" : ""; }

}  // namespace

Store::Store(std::shared_ptr<StoreConnection> connection)
    : connection_(std::move(connection)), timeout_(kStandardTimeout) {}

Store Store::with_timeout(Duration timeout) const {
  Store view = *this;
  view.timeout_ = resolve_timeout(timeout, timeout_);
  return view;
}

Store Store::with_deadline(Clock::time_point deadline) const {
  Store view = *this;
  view.deadline_ = std::min(deadline, deadline_);
  return view;
}

Duration Store::time_to_answer() const {
  const auto remaining = std::chrono::ceil<Duration>(deadline_ - Clock::now());
  return std::min(timeout_, std::max(remaining, kLeastTimeToAnswer));
}

void Store::add_prefix(const std::string& prefix) { prefix_ += escape(prefix) + '/'; }

std::string Store::full_key(const std::string& key) const { return prefix_ + escape(key); }

std::vector<std::string> Store::full_keys(const std::vector<std::string>& keys) const {
  std::vector<std::string> full;
  full.reserve(keys.size());
  for (const std::string& key : keys) full.push_back(full_key(key));
  return full;
}

void Store::set(const std::string& key, const std::string& value) const {
  check_size("value", value, kMaxStoreValueBytes);
  connection_->request(time_to_answer(), [key = full_key(key), value](c10d::Store& store) {
    store.set(key, value);
    // A TCP server does not acknowledge a set. Its answer to this shows that the value is there.
    return flag(store.check({key}));
  });
}

std::string Store::get(const std::string& key) const {
  wait({key});
  return connection_->request(time_to_answer(), [key = full_key(key)](c10d::Store& store) {
    return store.get_to_str(key);
  });
}

int64_t Store::add(const std::string& key, int64_t amount) const {
  const std::string sum =
      connection_->request(time_to_answer(), [key = full_key(key), amount](c10d::Store& store) {
        // A TCP server drops a client that adds to anything but a number.
        if (store.check({key}) && !parse_integer(store.get_to_str(key))) return std::string();
        return std::to_string(store.add(key, amount));
      });
  if (sum.empty()) throw InvalidArgument("the store's key ", quote(key), " holds no number");
  return std::stoll(sum);
}

std::string Store::compare_set(const std::string& key, const std::string& expected,
                               const std::string& desired) const {
  check_size("value", expected, kMaxStoreValueBytes);
  check_size("value", desired, kMaxStoreValueBytes);
  return connection_->request(time_to_answer(),
                              [key = full_key(key), expected, desired](c10d::Store& store) {
                                return store.compareSet(key, expected, desired);
                              });
}

void Store::wait(const std::vector<std::string>& keys, Duration timeout) const {
  // Polls, because a wait inside libtorch would hold up every other thread's requests.
  const Deadline deadline(resolve_timeout(timeout, timeout_));
  const Store bounded = with_timeout(deadline.timeout()).with_deadline(deadline.time());
  if (deadline.poll_until([&] { return bounded.check(keys); })) return;
  std::vector<std::string> missing;
  for (const std::string& key : keys) {
    if (keys.size() == 1 || !bounded.check({key})) missing.push_back(quote(key));
  }
  throw StoreError("waited ", describe(deadline.timeout()), " for ", join(missing), " in ",
                   connection_->description());
}

bool Store::check(const std::vector<std::string>& keys) const {
  const auto request = [keys = full_keys(keys)](c10d::Store& s) { return flag(s.check(keys)); };
  return keys.empty() || !connection_->request(time_to_answer(), request).empty();
}

bool Store::delete_key(const std::string& key) const {
  // libtorch's FileStore claims to have deleted any key.
  const auto request = [key = full_key(key)](c10d::Store& s) {
    return flag(s.check({key}) && s.deleteKey(key));
  };
  return !connection_->request(time_to_answer(), request).empty();
}

int64_t Store::num_keys() const {
  return std::stoll(connection_->request(
      time_to_answer(), [](c10d::Store& store) { return std::to_string(store.getNumKeys()); }));
}

}  // namespace dist_c10d
