#include "group/hooks.h"

#include <deque>

#include "base/waiting.h"

namespace dist_c10d {
namespace {

auto& postponed() {
  thread_local std::deque<std::pair<std::shared_ptr<const Hooks>, CompletedCall>> calls;
  return calls;
}

}  // namespace

std::function<void()> Hooks::add(CompletionHook hook) {
  if (!hook) throw InvalidArgument("on_completion needs a function");
  const auto entry = std::make_shared<const CompletionHook>(std::move(hook));
  entries_.lock()->push_back(entry);
  any_ = true;
  return [weak_hooks = weak_from_this(), weak_entry = std::weak_ptr(entry)] {
    const auto hooks = weak_hooks.lock();
    const auto entry = weak_entry.lock();
    if (!hooks) return;
    const auto entries = hooks->entries_.lock();
    std::erase(entries.value, entry);
    hooks->any_ = !entries->empty();
  };
}

void Hooks::notify(const CompletedCall& call) const {
  const std::vector<Entry> entries = entries_.lock().value;
  for (const Entry& hook : entries) {
    try {
      (*hook)(call);
    } catch (const std::exception& error) {
      TORCH_WARN("dist_c10d: a completion hook failed: ", message_of(error));
    }
  }
}

void Hooks::notify_or_postpone(CompletedCall call) const {
  if (!is_interruptible_thread()) return notify(call);
  postponed().emplace_back(shared_from_this(), std::move(call));
}

void Hooks::run_postponed() {
  while (!postponed().empty()) {
    const auto [hooks, call] = std::move(postponed().front());
    postponed().pop_front();
    hooks->notify(call);
  }
}

}  // namespace dist_c10d
