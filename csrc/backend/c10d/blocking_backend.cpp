#include "backend/c10d/blocking_backend.h"

#include <map>
#include <utility>

#include "base/background.h"
#include "base/process.h"

namespace dist_c10d {
namespace {

/// A copy that also keeps the name and the tensors, and so refers to nothing of the caller's.
class OwnedCollective : public CollectiveCopy {
 public:
  explicit OwnedCollective(const Collective& original) : CollectiveCopy(original), name_(name) {
    name = name_.c_str();
    for (Blocks* blocks : {&sends, &receives}) {
      for (Block& block : *blocks) {
        if (block.tensor)
          block.tensor = &tensors_.emplace(block.tensor, *block.tensor).first->second;
      }
    }
  }

 private:
  std::string name_;
  std::map<const at::Tensor*, at::Tensor> tensors_;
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
                             adapter->run(*owned);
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
