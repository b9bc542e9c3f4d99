#include "dist_c10d/store.h"

#include <algorithm>

#include "base/limits.h"
#include "base/process.h"
#include "base/text.h"
#include "dist_c10d/errors.h"
#include "store/c10d_store.h"

namespace dist_c10d {
namespace {

// A wait that has run out still asks the store what is missing.
constexpr Duration kLeastTimeToAnswer{500};
// A TCP server drops a client that asks about 2^17 keys at once.
constexpr size_t kMostKeysInRequest = 4096;
constexpr size_t kMostKeysNamed = 8;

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

/// Never waits, as `get` would if the key were deleted just before. Asked to swap a value that
/// nobody holds, a store answers with the key's own, or else with that one.
std::optional<std::string> look_up(c10d::Store& store, const std::string& key) {
  static const std::string kAbsent = "absent " + hex(random_id());
  std::string value = store.compareSet(key, kAbsent, kAbsent);
  return value == kAbsent ? std::nullopt : std::optional(std::move(value));
}

[[noreturn]] void throw_missing(const std::vector<std::string>& keys, Duration waited,
                                const StoreConnection& connection) {
  throw StoreError("waited ", describe(waited), " for ", join(keys), " in ",
                   connection.description());
}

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

std::string Store::full_key(const std::string& key) const {
  std::string full = prefix_ + escape(key);
  if (connection_->endpoint() && full.size() > kMaxTcpStoreKeyBytes) {
    throw InvalidArgument("a TCPStore's key may have at most ", kMaxTcpStoreKeyBytes,
                          " bytes with its prefixes, where / and % count as three, not ",
                          full.size());
  }
  return full;
}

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
  const Deadline deadline(timeout_);
  const Store bounded = with_deadline(deadline.time());
  const auto request = [key = full_key(key)](c10d::Store& store) {
    const auto value = look_up(store, key);
    return value ? *value + '.' : std::string();  // An empty value is a value too.
  };
  std::string answer;
  const auto is_there = [&] {
    return !(answer = connection_->request(bounded.time_to_answer(), request)).empty();
  };
  if (!deadline.poll_until(is_there)) throw_missing({quote(key)}, timeout_, *connection_);
  answer.pop_back();
  return answer;
}

int64_t Store::add(const std::string& key, int64_t amount) const {
  const std::string answer =
      connection_->request(time_to_answer(), [key = full_key(key), amount](c10d::Store& store) {
        // A TCP server drops a client that adds to anything but a number.
        const auto before = parse_integer(look_up(store, key).value_or("0"));
        if (!before) return std::string("holds no number");
        int64_t sum = 0;
        if (!__builtin_add_overflow(*before, amount, &sum)) {
          sum = store.add(key, amount);
          // Others may have added meanwhile.
          if (int64_t found = 0; !__builtin_sub_overflow(sum, amount, &found))
            return std::to_string(sum);
          store.add(key, static_cast<int64_t>(-static_cast<uint64_t>(amount)));
        }
        return c10::str("would not fit in 64 bits if ", amount, " were added");
      });
  if (const auto sum = parse_integer(answer)) return *sum;
  throw InvalidArgument("the store's key ", quote(key), " ", answer);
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
    if (missing.size() > kMostKeysNamed) break;
    if (keys.size() == 1 || !bounded.check({key}))
      missing.push_back(missing.size() < kMostKeysNamed ? quote(key) : "and more");
  }
  throw_missing(missing, deadline.timeout(), *connection_);
}

bool Store::check(const std::vector<std::string>& keys) const {
  const auto request = [keys = full_keys(keys)](c10d::Store& store) {
    for (auto first = keys.begin(); first != keys.end();) {
      const auto last = std::ranges::next(first, kMostKeysInRequest, keys.end());
      if (!store.check({std::exchange(first, last), last})) return flag(false);
    }
    return flag(true);
  };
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
