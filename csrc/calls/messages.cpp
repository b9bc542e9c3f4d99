#include "dist_c10d/messages.h"

#include <array>
#include <map>

#include "calls/call.h"
#include "calls/overlap.h"
#include "frontend/frontend.h"
#include "group/profiler.h"

namespace dist_c10d {
namespace {

using enum P2POp::Kind;

/// A message on the CPU, and the dense copy of its tensor, if it needs one.
class StagedMessage final : public MessageRequest {
 public:
  StagedMessage(const CallInfo& call, const Message& message, at::Tensor tensor)
      : MessageRequest(call, message),
        tensor_(std::move(tensor)),
        is_recorded_(!is_send && c10::GradMode::is_enabled()) {
    block = is_send ? staging_.read(tensor_) : staging_.write(tensor_);
  }

  void deliver() override {
    staging_.commit();
    if (is_recorded_ && needs_gradient) epilogue = mark_received;
  }
  /// For a blocking call, once it has ended.
  void conclude() const {
    if (epilogue != nullptr) epilogue(call.name, {tensor_});
  }

 private:
  const at::Tensor tensor_;
  /// A receive that was made with grad mode on.
  const bool is_recorded_;
  Staging staging_{/*on_cpu=*/true};
};

/// A message whose arguments have been checked. The tensor must outlive it.
class Transfer {
 public:
  Transfer(const char* name, P2POp::Kind kind, const at::Tensor& tensor, std::optional<Rank> peer,
           const MessageOptions& options)
      : group_(Frontend::current().get(options.group.name())), tensor_(&tensor) {
    Call call(*group_, name, false);
    group_->check_healthy(call.info());
    message_.is_send = kind == Send;
    message_.tag = options.tag;
    try {
      group_->wait_for_callbacks(/*is_collective=*/false);
      call.begin(options.group, options.timeout);
      message_.is_send ? call.reads(tensor) : call.writes(tensor);
      if (message_.is_send && needs_gradient(tensor)) {
        is_source_ = true;
        call.moves_one_way();
        message_.needs_gradient = call.sends_what_needs_gradient();
      }
      if (peer) message_.peer = call.root(*peer);
      if (message_.is_send && !peer) throw InvalidArgument("a send needs a destination");
      if (message_.peer == call.rank())
        throw InvalidArgument("rank ", call.info().root, " cannot exchange a message with itself");
      if (call.size() == 1) throw InvalidArgument("the group has no other member");
      if (options.tag < 0 || options.tag > INT32_MAX)
        throw InvalidArgument("a tag must be from 0 to ", INT32_MAX, ", not ", options.tag);
      if (is_on_stream()) group_->gpu_backend().check_can(message_, tensor.device());
      call.accept(is_on_stream());
    } catch (const Error& error) {
      call.raise(error);
    }
    call_ = call.info();
    message_.dtype = tensor.scalar_type();
  }

  /// Returns the global rank of a receive's source.
  int complete() {
    if (is_on_stream()) return launch({this}).source_rank();
    StagedMessage request = staged();
    group_->run(std::array<MessageRequest*, 1>{&request});
    request.conclude();
    return message_.is_send ? -1 : group_->global_rank(request.source);
  }

  static void complete_together(std::array<Transfer, 2>& pair) {
    if (pair[0].is_on_stream() || pair[1].is_on_stream()) return wait_all(start_together(pair));
    mark_exchange(pair);
    keep_apart(pair);
    std::array requests{pair[0].staged(), pair[1].staged()};
    pair[0].group_->run(std::array<MessageRequest*, 2>{&requests.front(), &requests.back()});
    for (const StagedMessage& request : requests) request.conclude();
  }

  Work start() {
    if (is_on_stream()) return launch({this});
    return group_->start(std::make_unique<StagedMessage>(call_, message_, *tensor_), {*tensor_});
  }

  /// Starts them so that none waits for another. Returns a work for each.
  static std::vector<Work> start_together(std::span<Transfer> transfers) {
    mark_exchange(transfers);
    keep_apart(transfers);
    std::vector<Work> works(transfers.size());
    std::map<std::pair<int, c10::DeviceIndex>, std::vector<size_t>> by_peer;
    for (size_t i = 0; i < transfers.size(); ++i) {
      Transfer& transfer = transfers[i];
      if (transfer.is_on_stream()) {
        by_peer[{transfer.message_.peer, transfer.tensor_->device().index()}].push_back(i);
      } else {
        works[i] = transfer.start();
      }
    }
    // In ascending order of peers, which every member's pairs agree with. So no cycle of members
    // can wait for each other, not even to connect.
    for (const auto& [peer, indices] : by_peer) {
      std::vector<Transfer*> with_peer;
      for (const size_t i : indices) with_peer.push_back(&transfers[i]);
      const Work work = launch(with_peer);
      for (const size_t i : indices) works[i] = work;
    }
    return works;
  }

 private:
  bool is_on_stream() const { return group_->is_on_stream(tensor_->device()); }

  StagedMessage staged() const { return {call_, message_, *tensor_}; }

  /// Marks what is received in exchange for tensors that need a gradient.
  static void mark_exchange(std::span<Transfer> transfers) {
    if (std::ranges::none_of(transfers, &Transfer::is_source_)) return;
    Tensors sources;
    Tensors received;
    for (const Transfer& transfer : transfers) {
      if (transfer.is_source_) sources.push_back(*transfer.tensor_);
      if (!transfer.message_.is_send) received.push_back(*transfer.tensor_);
    }
    mark_cut(transfers[0].call_.name, received, sources);
  }

  /// Refuses receives that overlap, and gives a copy to each send that one might overwrite.
  static void keep_apart(std::span<Transfer> transfers) {
    c10::SmallVector<const at::Tensor*, 8> received;
    for (const Transfer& transfer : transfers) {
      if (!transfer.message_.is_send) received.push_back(transfer.tensor_);
    }
    if (received.size() > 1 && elements_overlap(received)) {
      throw InvalidArgument(transfers[0].call_.error_prefix(transfers[0].group_->name()),
                            "the tensors that receive overlap in memory");
    }
    const Spans written(received);
    for (Transfer& transfer : transfers) {
      if (!transfer.message_.is_send || written.count_meeting(*transfer.tensor_) == 0) continue;
      transfer.copy_ = transfer.tensor_->detach().clone();
      transfer.tensor_ = &transfer.copy_;
    }
  }

  /// For messages with one peer, on one GPU.
  static Work launch(const std::vector<Transfer*>& transfers) {
    const Transfer& first = *transfers[0];
    CallInfo call = first.call_;
    call.bytes = 0;
    MessageCounts counts;
    Tensors tensors;
    for (const Transfer* transfer : transfers) {
      call.bytes += transfer->call_.bytes;
      ++(transfer->message_.is_send ? counts.sent : counts.received);
      tensors.push_back(*transfer->tensor_);
    }
    const auto on_backend = [&](GpuBackend& backend) {
      Staging staging(/*on_cpu=*/false);
      std::vector<Message> messages;
      for (Transfer* transfer : transfers) {
        Message& message = messages.emplace_back(transfer->message_);
        const at::Tensor& tensor = *transfer->tensor_;
        message.block = message.is_send ? staging.read(tensor) : staging.write(tensor);
      }
      const int peer = backend.launch(messages);
      staging.commit();
      return peer;
    };
    return first.group_->launch_messages(call, first.message_.peer, counts, on_backend,
                                         std::move(tensors));
  }

  std::shared_ptr<Group> group_;
  CallInfo call_;
  const at::Tensor* tensor_;
  at::Tensor copy_;
  Message message_;
  bool is_source_ = false;
};

}  // namespace

void send(const at::Tensor& tensor, Rank dst, const MessageOptions& options) {
  if (is_idle(options.group)) return;
  const ProfiledScope profiled("send");
  Transfer("send", Send, tensor, dst, options).complete();
}

int recv(const at::Tensor& tensor, std::optional<Rank> src, const MessageOptions& options) {
  if (src && src->is_global && is_rehearsed(options.group)) return static_cast<int>(src->value);
  const ProfiledScope profiled("recv");
  return options.group.is_inert() ? -1 : Transfer("recv", Receive, tensor, src, options).complete();
}

Work isend(const at::Tensor& tensor, Rank dst, const MessageOptions& options) {
  const ProfiledScope profiled("isend");
  return options.group.is_inert() ? Work() : Transfer("isend", Send, tensor, dst, options).start();
}

Work irecv(const at::Tensor& tensor, std::optional<Rank> src, const MessageOptions& options) {
  const ProfiledScope profiled("irecv");
  return options.group.is_inert() ? Work()
                                  : Transfer("irecv", Receive, tensor, src, options).start();
}

void send_recv(const at::Tensor& send_tensor, Rank dst, const at::Tensor& recv_tensor, Rank src,
               const MessageOptions& options) {
  if (is_idle(options.group)) return;
  const ProfiledScope profiled("send_recv");
  // A send is quicker if it knows of the receive.
  std::array pair{Transfer("send_recv", Receive, recv_tensor, src, options),
                  Transfer("send_recv", Send, send_tensor, dst, options)};
  Transfer::complete_together(pair);
}

std::vector<Work> batch_isend_irecv(const std::vector<P2POp>& ops, const ProcessGroup& group,
                                    Duration timeout) {
  if (group.is_inert()) return std::vector<Work>(ops.size());
  const ProfiledScope profiled("batch_isend_irecv");
  std::vector<Transfer> transfers;
  transfers.reserve(ops.size());
  for (const P2POp& op : ops) {
    transfers.emplace_back("batch_isend_irecv", op.kind, op.tensor, op.peer,
                           MessageOptions{group, op.tag, timeout});
  }
  return Transfer::start_together(transfers);
}

}  // namespace dist_c10d
