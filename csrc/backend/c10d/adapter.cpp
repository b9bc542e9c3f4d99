#include "backend/c10d/adapter.h"

#include <algorithm>
#include <cstring>

#include "backend/c10d/operands.h"
#include "backend/c10d/translate.h"
#include "backend/header.h"
#include "backend/streams.h"
#include "base/text.h"

namespace dist_c10d {
namespace {

using C10dWork = c10::intrusive_ptr<c10d::Work>;

/// For an adopted or registered backend. Nobody watches its members and c10d's errors carry no
/// code, so their wording is all that there is to choose a kind by.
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
auto with_our_errors(bool is_foreign, Fn fn) {
  try {
    return fn();
  } catch (const StoreError& error) {
    if (is_foreign) throw;
    throw GpuBackend::Fault(error.kind(), error.detail());
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    const std::string message = message_of(error);
    if (is_foreign) throw_error(guess_kind(message), "the backend reports: " + message);
    throw GpuBackend::Fault(ErrorKind::Aborted, message);
  }
}

C10dWork start_message(c10d::ProcessGroup& group, const Message& message, int peer) {
  Tensors tensors = {movable_view(message.block)};
  const int tag = static_cast<int>(message.tag);
  if (message.is_send) return group.send(tensors, peer, tag);
  return peer == kAnyPeer ? group.recvAnysource(tensors, tag) : group.recv(tensors, peer, tag);
}

int finish_message(const C10dWork& work, int peer) {
  if (work) work->wait();
  return peer == kAnyPeer ? work->sourceRank() : peer;
}

/// NCCL connects each direction at its first message, and blocks the CPU until the other end has
/// made its own. Now is the one moment when that end is known to be ready.
void open_both_directions(c10d::ProcessGroup& pair, c10::Device device) {
  const Tensors tokens = at::empty({2, 1}, device).unbind();
  Tensors outgoing = {tokens[0]};
  Tensors incoming = {tokens[1]};
  coalesced(pair, [&] {
    pair.send(outgoing, 1 - pair.getRank(), 0);
    pair.recv(incoming, 1 - pair.getRank(), 0);
  });
}

}  // namespace

Adapter::Adapter(const TorchGroup& target, const Options& options)
    : options_(options),
      foreign_(std::make_shared<Communicator>(target)),
      communicators_(
          std::make_shared<Communicators>(nullptr, options.members, options.rank, false)) {}

Adapter::Adapter(CommunicatorFactory factory, const Options& options)
    : options_(options),
      communicators_(std::make_shared<Communicators>(std::move(factory), options.members,
                                                     options.rank, options.high_priority_stream)) {}

std::shared_ptr<Communicator> Adapter::communicator(int peer, c10::Device device) {
  if (foreign_) return foreign_;
  auto found = communicators_->find(peer, device);
  if (!found) {
    found = communicators_->connect(peer, device, check_group_);
    if (peer != kEveryone)
      found->use(true, [&](auto& pair) { open_both_directions(pair, device); });
  }
  if (capture_id(current_stream(device)) != 0) found->is_in_graphs = true;
  return found;
}

template <class Fn>
auto Adapter::on_group(int peer, c10::Device device, Fn fn) {
  const at::AutoDispatchBelowADInplaceOrView unseen_by_autograd;
  return with_our_errors(/*is_foreign=*/foreign_ != nullptr,
                         [&] { return communicator(peer, device)->use(options_.can.streams, fn); });
}

void Adapter::check_connected_unless_eager(int peer, c10::Device device) {
  if (foreign_ || communicators_->find(peer, device)) return;
  check_not_captured(
      device, peer == kEveryone ? "a group's first collective on a GPU, which connects its members,"
                                : "the first message between two members, which connects them,");
}

void Adapter::check_can(std::optional<ReduceOp> op, c10::Device device) {
  if (op >= ReduceOp::BitAnd && !options_.can.bitwise_ops) {
    throw Unavailable("the backend for GPU tensors has no ", to_string(*op));
  }
  if (options_.check_calls) check_not_captured(device, "a call that is compared between members");
  check_connected_unless_eager(kEveryone, device);
}

void Adapter::check_can(const Message& message, c10::Device device) {
  if (message.tag != 0 && !options_.can.tags) {
    throw Unavailable("the backend for GPU tensors has no tags");
  }
  if (message.peer == kAnyPeer && !options_.can.any_source) {
    throw Unavailable("the backend for GPU tensors cannot receive from any source");
  }
  check_connected_unless_eager(message.peer, device);
}

void Adapter::check_launched(int peer, c10::Device device) {
  if (const auto own = communicators_->find(peer, device)) own->check();
}

void Adapter::wait_until(const std::function<bool()>& is_done, c10::Device device) {
  const auto check = [&] {
    check_launched(kEveryone, device);
    check_group_();
  };
  Deadline(kLongestTimeout, check).poll_until(is_done);
  check();
}

void Adapter::synchronize(c10::Device device) {
  if (device.is_cpu()) return;
  const c10::Event end = end_of(current_stream(device));
  wait_until([&] { return is_reached(end); }, device);
  const LaunchLedger::Position position = ledger_.position(kEveryone);
  ledger_.note_finished(position);
  wait_until([&] { return ledger_.is_confirmed(position); }, device);
}

bool Adapter::premultiplies(c10::ScalarType dtype) const {
  // libtorch hands NCCL the first two bytes of a float as the factor of a bfloat16.
  return options_.can.premultiplied_sums && dtype != at::kBFloat16;
}

c10::Device Adapter::device_of(const Collective& call) {
  if (const at::Tensor* tensor = call.any_block().tensor) return tensor->device();
  return options_.can.streams ? c10::impl::VirtualGuardImpl(c10::kCUDA).getDevice() : c10::kCPU;
}

void Adapter::run(c10::ArrayRef<Collective> calls) {
  const c10::Device device = device_of(calls[0]);
  // The first one's header covers the shapes of all.
  ledger_.note(calls[0]);
  if (options_.check_calls && foreign_) {
    compare_calls(calls[0]);
  } else if (options_.check_calls) {
    const LaunchLedger::Position position = ledger_.position(kEveryone);
    wait_until([&] { return ledger_.is_agreed(position); }, device);
  }
  if (calls[0].primitive == Primitive::Refusal) return;
  on_group(kEveryone, device, [&](c10d::ProcessGroup& group) {
    run_on_c10d(group, calls, options_.rank, options_.can);
  });
}

void Adapter::compare_calls(const Collective& call) {
  const Header header = make_header(call, options_.rank);
  std::string own(reinterpret_cast<const char*>(&header), sizeof(header));
  own += describe(call, options_.members);

  const auto size = std::ssize(options_.members);
  const at::Tensor rows = at::empty({size, std::ssize(own)}, at::kByte);
  Tensors input = {at::from_blob(own.data(), {std::ssize(own)}, at::kByte).clone()};
  std::vector<Tensors> outputs = {rows.unbind()};
  on_group(kEveryone, c10::kCPU, [&](c10d::ProcessGroup& group) {
    group.allgather(outputs, input, {.timeout = call.timeout})->wait();
  });

  std::vector<Header> headers(size);
  std::string descriptions;
  for (int64_t member = 0; member < size; ++member) {
    const char* row = static_cast<const char*>(rows.const_data_ptr()) + member * own.size();
    std::memcpy(&headers[member], row, sizeof(Header));
    descriptions.append(row + sizeof(Header), kDescriptionBytes);
  }
  if (!all_agree(headers)) throw_mismatch(descriptions, options_.members);
}

int Adapter::launch(c10::ArrayRef<Message> messages) {
  int peer = messages[0].peer;
  on_group(peer, messages[0].block.tensor->device(), [&](c10d::ProcessGroup& group) {
    for (const Message& message : messages) ledger_.note(message);
    const int other_end = foreign_ ? peer : 1 - group.getRank();
    std::vector<C10dWork> works;
    // In an order that both ends share, in case the backend runs one at a time.
    const auto start_all = [&] {
      for (const bool sends : {options_.rank < peer, options_.rank >= peer}) {
        for (const Message& message : messages) {
          if (message.is_send == sends) works.push_back(start_message(group, message, other_end));
        }
      }
    };
    if (options_.can.coalescing) return coalesced(group, start_all);
    start_all();
    for (const C10dWork& work : works) peer = finish_message(work, messages[0].peer);
  });
  return peer;
}

std::function<int()> Adapter::start_on_cpu(const Message& message) {
  const auto work = on_group(message.peer, c10::kCPU, [&](c10d::ProcessGroup& group) {
    return start_message(group, message, message.peer);
  });
  return [work, peer = message.peer, tensor = *message.block.tensor] {
    return with_our_errors(/*is_foreign=*/true, [&] { return finish_message(work, peer); });
  };
}

void Adapter::interrupt() {
  if (foreign_ && options_.owned) foreign_->abort();
  communicators_->abort();
}

void Adapter::close() {
  communicators_->close();
  if (foreign_ && options_.owned) foreign_->shutdown();
}

}  // namespace dist_c10d
