#include "store/c10d_store.h"

#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#include <utility>

#include "base/limits.h"
#include "base/process.h"
#include "base/text.h"
#include "dist_c10d/errors.h"

namespace dist_c10d {

std::shared_ptr<StoreConnection> connection_to(c10::intrusive_ptr<c10d::Store> store,
                                               std::string description,
                                               std::optional<Endpoint> endpoint,
                                               std::shared_ptr<void> companion) {
  c10d::Store* raw = store.get();
  std::shared_ptr<c10d::Store> shared(
      raw, [store = std::move(store), companion = std::move(companion)](c10d::Store*) {});
  return make_shared_unless_forked<StoreConnection>(std::move(shared), std::move(description),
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

void StoreView::forget_own_keys() {
  const std::lock_guard lock(mutex_);
  for (const std::string& key : std::exchange(own_keys_, {})) store_.delete_key(key);
}

c10::intrusive_ptr<c10d::Store> StoreView::clone() {
  auto copy = c10::make_intrusive<StoreView>(store_, timeout_);
  copy->cancelled_ = cancelled_;
  return copy;
}

void StoreView::set(const std::string& key, const Value& value) {
  store_.set(key, to_text(value));
  const std::lock_guard lock(mutex_);
  own_keys_.push_back(key);
}

StoreView::Value StoreView::compareSet(const std::string& key, const Value& expected,
                                       const Value& desired) {
  return to_value(store_.compare_set(key, to_text(expected), to_text(desired)));
}

StoreView::Value StoreView::get(const std::string& key) {
  wait({key});
  return to_value(store_.get(key));
}

void StoreView::wait(const Keys& keys, const Duration& timeout) {
  const Deadline deadline(timeout > kNoTimeout ? timeout : kLongestTimeout, [&] {
    if (*cancelled_) throw Aborted("the group was given up while waiting for the store");
  });
  const auto bounded = store_.with_deadline(deadline.time());
  const auto are_there = [&] { return bounded.check(keys); };
  if (with_standard_exceptions([&] { return deadline.poll_until(are_there); })) return;
  throw StoreError("waited ", describe(timeout), " for the keys ", printable(join(keys)));
}

}  // namespace dist_c10d
