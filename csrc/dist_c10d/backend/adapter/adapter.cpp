#include "dist_c10d/backend/adapter/adapter.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "dist_c10d/backend/adapter/translate.h"
#include "dist_c10d/backend/header.h"
#include "dist_c10d/base/background.h"
#include "dist_c10d/base/text.h"

namespace dist_c10d {
namespace {

/// c10d's errors have no kinds, so their wording has to do.
ErrorKind guess_kind(const std::string& message) {
  const std::string text = lowercase(message);
  const auto mentions = [&](std::initializer_list<const char*> words) {
    return std::ranges::any_of(words, [&](const char* w) { return text.find(w) != text.npos; });
  };
  if (mentions({"not support", "unsupported", "not implemented", "notimplemented",
                "cannot use reduceop", "no backend type associated"})) {
    return ErrorKind::Unavailable;
  }
  if (mentions({"timed out", "timeout"})) return ErrorKind::Timeout;
  if (mentions({"by peer", "remote process", "remoteerror"})) return ErrorKind::PeerLost;
  return ErrorKind::Aborted;
}

template <class Fn>
auto with_our_errors(Fn fn) {
  try {
    return fn();
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    const std::string message = message_of(error);
    throw_error(guess_kind(message), "the backend reports: " + message);
  }
}

int wait_for_message(const c10::intrusive_ptr<c10d::Work>& work, int peer) {
  return with_our_errors([&] {
    if (work) work->wait();
    return peer == kAnySource ? work->sourceRank() : peer;
  });
}

}  // namespace

Adapter::Adapter(std::function<TorchGroup()> make, Options options)
    : Backend({.is_foreign = !options.is_nccl}),
      options_(std::move(options)),
      make_(std::move(make)) {}

Adapter::Adapter(const TorchGroup& target, Options options)
    : Adapter(std::function<TorchGroup()>(), std::move(options)) {
  set_target(target);
}

void Adapter::set_target(const TorchGroup& target) {
  target_ = target;
  group_ = target.backend ? wrap_backend(target.backend) : target.group;
}

c10::intrusive_ptr<c10d::ProcessGroup> Adapter::target() {
  const std::lock_guard lock(mutex_);
  if (make_) {
    set_target(make_());
    make_ = nullptr;
  }
  if (!group_) throw Aborted("the backend was shut down");
  // NCCL's watchdog notes a fault in an earlier call, and aborts the communicator.
  const auto fault = options_.is_nccl ? target_->backend->getError() : c10d::ErrorType::SUCCESS;
  if (fault == c10d::ErrorType::TIMEOUT) throw Timeout("an earlier NCCL call timed out");
  if (fault != c10d::ErrorType::SUCCESS) throw PeerLost("NCCL failed in an earlier call");
  return group_;
}

Ticks Adapter::run(const Collective& call) {
  if (call.primitive == Primitive::Refusal && !options_.check_calls) return 0;
  with_our_errors([&] {
    if (options_.is_nccl) check_nccl_can(call);
    const auto group = target();
    if (options_.check_calls) compare_calls(*group, call);
    run_on_c10d(*group, call, options_.rank, options_.is_nccl);
  });
  return 0;
}

void Adapter::compare_calls(c10d::ProcessGroup& group, const Collective& call) const {
  const Header header = make_header(call, options_.rank);
  std::string own(reinterpret_cast<const char*>(&header), sizeof(header));
  own += describe(call, options_.members);

  const auto size = std::ssize(options_.members);
  Tensors input = {at::from_blob(own.data(), {std::ssize(own)}, at::kByte)
                       .to(control_device(), at::kByte, false, true)};
  const at::Tensor gathered = input[0].new_empty({size, std::ssize(own)});
  std::vector<Tensors> outputs = {gathered.unbind()};
  group.allgather(outputs, input, {.timeout = call.timeout})->wait();

  const at::Tensor rows = gathered.cpu();
  std::vector<Header> headers(size);
  std::string descriptions;
  for (int64_t member = 0; member < size; ++member) {
    const char* row = static_cast<const char*>(rows.const_data_ptr()) + member * own.size();
    std::memcpy(&headers[member], row, sizeof(Header));
    descriptions.append(row + sizeof(Header), kDescriptionBytes);
  }
  if (!all_agree(headers)) throw_mismatch(descriptions, options_.members);
}

c10::intrusive_ptr<c10d::Work> Adapter::start(const Message& message) {
  if (options_.is_nccl && message.tag != 0) throw Unavailable("NCCL has no tags");
  if (options_.is_nccl && message.peer == kAnySource) {
    throw Unavailable("NCCL cannot receive from any source");
  }
  return with_our_errors([&] {
    Tensors tensors = {movable_view(message.block)};
    const int tag = static_cast<int>(message.tag);
    if (message.is_send) return target()->send(tensors, message.peer, tag);
    if (message.peer == kAnySource) return target()->recvAnysource(tensors, tag);
    return target()->recv(tensors, message.peer, tag);
  });
}

std::optional<int> Adapter::try_transfer(const Message& message) {
  return wait_for_message(start(message), message.peer);
}

void Adapter::post(const Message& message, MessageCallback done) {
  const auto work = start(message);
  run_in_background([work, peer = message.peer, done = std::move(done)] {
    int other_end = peer;
    std::exception_ptr error;
    try {
      other_end = wait_for_message(work, peer);
    } catch (...) {
      error = std::current_exception();
    }
    done(other_end, error);
  });
}

void Adapter::interrupt() {
  if (!options_.owned) return;
  std::unique_lock lock(mutex_);
  const auto group = group_;
  lock.unlock();
  if (group) group->abort();
}

void Adapter::close() {
  std::unique_lock lock(mutex_);
  make_ = nullptr;
  const auto group = std::exchange(group_, {});
  // NCCL's memory goes now. A Python object stays, since a call may still be inside it.
  const auto target = options_.is_nccl ? std::exchange(target_, {}) : target_;
  lock.unlock();
  if (group && options_.owned) target->shutdown();
}

}  // namespace dist_c10d
