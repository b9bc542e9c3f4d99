#include "dist_c10d/store.h"

#include <ATen/core/functional.h>

#include "base/background.h"
#include "base/limits.h"
#include "base/text.h"
#include "store/connection.h"

namespace dist_c10d {
namespace {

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

/// Asked to swap a value that nobody holds, a store answers with the key's own, or else with that
/// one. `store` is a `Store` or a backend.
std::optional<std::string> look_up(auto& store, const std::string& key) {
  static const std::string kAbsent = "absent " + hex(random_id());
  std::string value = store.compare_set(key, kAbsent, kAbsent);
  return value == kAbsent ? std::nullopt : std::optional(std::move(value));
}

/// Returns the sum in decimal, or else why there is none.
std::string add_if_possible(StoreBackend& store, const std::string& key, int64_t amount) {
  // A TCP server drops a client that adds to anything but a number.
  const auto before = parse_integer(look_up(store, key).value_or("0"));
  if (!before) return "holds no number";
  if (int64_t sum = 0; !__builtin_add_overflow(*before, amount, &sum)) {
    sum = store.add(key, amount);
    // Others may have added meanwhile.
    if (int64_t found = 0; !__builtin_sub_overflow(sum, amount, &found)) return std::to_string(sum);
    store.add(key, static_cast<int64_t>(-static_cast<uint64_t>(amount)));
  }
  return concat("would not fit in 64 bits if ", amount, " were added");
}

[[noreturn]] void throw_missing(const std::vector<std::string>& keys, Duration waited,
                                const StoreConnection& connection) {
  throw StoreError("waited ", describe(waited), " for ", join(keys), " in ",
                   connection.description());
}

}  // namespace

auto StoreConnection::request(Duration timeout, const auto& method, const auto&... arguments) {
  if (endpoint_ && fork_generation_ != fork_generation()) {
    throw StoreError(description_, " was opened before this process was forked; open it again");
  }
  using Answer =
      std::optional<decltype(std::invoke(method, std::declval<StoreBackend&>(), arguments...))>;
  // The thread's reference ends with the request, so that the caller's can be the last one.
  const auto ask = [=, weak = weak_from_this()]() -> Answer {
    const auto self = weak.lock();
    if (!self || !self->turn_.try_lock_for(timeout)) return std::nullopt;
    const MutexLock turn(self->turn_, std::adopt_lock);
    return std::invoke(method, *self->backend_, arguments...);
  };
  try {
    if (Answer answer = call_abandonably(Deadline(timeout), ask).value_or(std::nullopt))
      return *std::move(answer);
  } catch (const std::exception& error) {
    is_broken_ = dynamic_cast<const std::system_error*>(&error) == nullptr;
    throw StoreError(description_, " failed: ", message_of(error));
  }
  throw StoreError(description_, " did not answer within ", describe(timeout));
}

std::optional<std::string> peek(const Store& store, const std::string& key) {
  return look_up(store, key);
}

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
  return std::min(timeout_, std::max(remaining, timing::kLastStoreRequest));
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

void Store::set(const std::string& key, const std::string& value) const {
  check_size("value", value, kMaxStoreValueBytes);
  connection_->request(time_to_answer(), [key = full_key(key), value](StoreBackend& store) {
    store.set(key, value);
    return true;
  });
}

std::string Store::get(const std::string& key) const {
  const Deadline deadline(timeout_);
  const Store bounded = with_deadline(deadline.time());
  std::optional<std::string> value;
  if (!deadline.poll_until([&] { return (value = peek(bounded, key)).has_value(); }))
    throw_missing({quote(key)}, timeout_, *connection_);
  return *std::move(value);
}

int64_t Store::add(const std::string& key, int64_t amount) const {
  const std::string answer =
      connection_->request(time_to_answer(), &add_if_possible, full_key(key), amount);
  if (const auto sum = parse_integer(answer)) return *sum;
  throw InvalidArgument("the store's key ", quote(key), " ", answer);
}

std::string Store::compare_set(const std::string& key, const std::string& expected,
                               const std::string& desired) const {
  check_size("value", expected, kMaxStoreValueBytes);
  check_size("value", desired, kMaxStoreValueBytes);
  return connection_->request(time_to_answer(), &StoreBackend::compare_set, full_key(key), expected,
                              desired);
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
  const auto full = c10::fmap(keys, [&](const std::string& key) { return full_key(key); });
  return keys.empty() || connection_->request(time_to_answer(), &StoreBackend::check, full);
}

bool Store::delete_key(const std::string& key) const {
  return connection_->request(time_to_answer(), &StoreBackend::delete_key, full_key(key));
}

int64_t Store::num_keys() const {
  return connection_->request(time_to_answer(), &StoreBackend::num_keys);
}

}  // namespace dist_c10d
