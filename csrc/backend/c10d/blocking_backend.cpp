#include "backend/c10d/blocking_backend.h"

#include <forward_list>
#include <utility>

#include "base/background.h"
#include "base/process.h"

namespace dist_c10d {
namespace {

/// A copy that refers to nothing of the caller's.
struct OwnedCollective {
  explicit OwnedCollective(const Collective& original)
      : call(original), name(original.name), label(original.label), shapes(original.shapes.vec()) {
    call.name = name.c_str();
    call.shapes = shapes;
    call.label = label;
    std::map<const at::Tensor*, const at::Tensor*> copies = {{nullptr, nullptr}};
    for (Blocks* blocks : {&call.sends, &call.receives}) {
      for (Block& block : *blocks) {
        if (!copies.contains(block.tensor))
          copies[block.tensor] = &tensors.emplace_front(*block.tensor);
        block.tensor = copies[block.tensor];
      }
    }
  }

  Collective call;
  std::string name;
  std::string label;
  std::vector<int64_t> shapes;
  std::forward_list<at::Tensor> tensors;
};

}  // namespace

std::function<void()> BlockingBackend::reporting_to(std::shared_ptr<Result> result,
                                                    std::function<int()> fn) const {
  return [result = std::move(result), fn = std::move(fn), doorbell = doorbell_] {
    try {
      result->peer = fn();
    } catch (...) {
      park_if_exiting();
      result->failure = std::current_exception();
    }
    result->is_there = true;
    doorbell->ring();
  };
}

void BlockingBackend::post(const Collective& call) {
  collective_ = std::make_shared<Result>();
  auto task = reporting_to(collective_,
                           [adapter = adapter_, owned = std::make_shared<OwnedCollective>(call)] {
                             adapter->run(owned->call);
                             return kAnyPeer;
                           });
  ++moves_;
  if (call.waiter != std::this_thread::get_id() || is_interruptible_thread()) {
    return run_in_background(std::move(task));
  }
  runner_task_ = std::move(task);
  runner_ = call.waiter;
}

void BlockingBackend::before_sleep() {
  if (runner_ != std::this_thread::get_id()) return;
  runner_ = std::thread::id();
  std::exchange(runner_task_, nullptr)();
}

bool BlockingBackend::advance_collective() {
  if (!collective_->is_there) return false;
  ++moves_;
  if (collective_->failure) std::rethrow_exception(collective_->failure);
  return true;
}

void BlockingBackend::post(Message& message, Messages& ended) {
  try {
    const auto result = std::make_shared<Result>();
    run_in_background(reporting_to(result, adapter_->start_on_cpu(message)));
    messages_.emplace_back(&message, result);
  } catch (const std::exception&) {
    message.failure = std::current_exception();
    ended.push(message);
  }
}

void BlockingBackend::advance_messages(Messages& ended) {
  moves_ += messages_.remove_if([&](const auto& pending) {
    const auto& [message, result] = pending;
    if (!result->is_there) return false;
    message->peer = result->peer;
    message->failure = result->failure;
    ended.push(*message);
    return true;
  });
}

void BlockingBackend::abandon(Messages& ended) {
  for (const auto& [message, result] : std::exchange(messages_, {})) ended.push(*message);
}

}  // namespace dist_c10d
