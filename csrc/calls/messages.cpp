#include "dist_c10d/messages.h"

#include <array>
#include <map>

#include "calls/call.h"
#include "calls/overlap.h"
#include "calls/short_path.h"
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
class CheckedMessage {
 public:
  [[gnu::noinline]] CheckedMessage(const char* name, P2POp::Kind kind, const at::Tensor& tensor,
                                   std::optional<Rank> peer, const MessageOptions& options)
      : group_(Frontend::current().get_or_create(options.group)), tensor_(&tensor) {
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
        message_.needs_gradient = call.moves_one_way();
      }
      if (peer) message_.peer = call.root(*peer);
      if (message_.is_send && !peer) throw InvalidArgument("a send needs a destination");
      if (message_.peer == call.rank())
        throw InvalidArgument("rank ", call.info().root, " cannot exchange a message with itself");
      if (call.size() == 1) throw InvalidArgument("the group has no other member");
      if (!is_valid_tag(options.tag))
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
  [[gnu::noinline]] int complete() {
    if (is_on_stream()) return launch({this}).source_rank();
    StagedMessage request = staged();
    group_->run(std::array<MessageRequest*, 1>{&request});
    request.conclude();
    return message_.is_send ? -1 : group_->global_rank(request.source);
  }

  [[gnu::noinline]] static void complete_together(std::array<CheckedMessage, 2>& pair) {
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
  static std::vector<Work> start_together(std::span<CheckedMessage> checked) {
    mark_exchange(checked);
    keep_apart(checked);
    std::vector<Work> works(checked.size());
    std::map<std::pair<int, c10::DeviceIndex>, std::vector<size_t>> by_peer;
    for (size_t i = 0; i < checked.size(); ++i) {
      CheckedMessage& each = checked[i];
      if (each.is_on_stream()) {
        by_peer[{each.message_.peer, each.tensor_->device().index()}].push_back(i);
      } else {
        works[i] = each.start();
      }
    }
    // In ascending order of peers, which every member's pairs agree with. So no cycle of members
    // can wait for each other, not even to connect.
    for (const auto& [peer, indices] : by_peer) {
      std::vector<CheckedMessage*> with_peer;
      for (const size_t i : indices) with_peer.push_back(&checked[i]);
      const Work work = launch(with_peer);
      for (const size_t i : indices) works[i] = work;
    }
    return works;
  }

 private:
  bool is_on_stream() const { return group_->is_on_stream(tensor_->device()); }

  StagedMessage staged() const { return {call_, message_, *tensor_}; }

  /// Marks what is received in exchange for tensors that need a gradient.
  static void mark_exchange(std::span<CheckedMessage> checked) {
    if (std::ranges::none_of(checked, &CheckedMessage::is_source_)) return;
    Tensors sources;
    Tensors received;
    for (const CheckedMessage& each : checked) {
      if (each.is_source_) sources.push_back(*each.tensor_);
      if (!each.message_.is_send) received.push_back(*each.tensor_);
    }
    mark_cut(checked[0].call_.name, received, sources);
  }

  /// Refuses receives that overlap, and gives a copy to each send that one might overwrite.
  static void keep_apart(std::span<CheckedMessage> checked) {
    c10::SmallVector<const at::Tensor*, 8> received;
    for (const CheckedMessage& each : checked) {
      if (!each.message_.is_send) received.push_back(each.tensor_);
    }
    if (received.size() > 1 && elements_overlap(received)) {
      throw InvalidArgument(checked[0].call_.error_prefix(checked[0].group_->name()),
                            "the tensors that receive overlap in memory");
    }
    const Spans written(received);
    for (CheckedMessage& each : checked) {
      if (!each.message_.is_send || written.count_meeting(*each.tensor_) == 0) continue;
      each.copy_ = each.tensor_->detach().clone();
      each.tensor_ = &each.copy_;
    }
  }

  /// For messages with one peer, on one GPU.
  static Work launch(const std::vector<CheckedMessage*>& checked) {
    const CheckedMessage& first = *checked[0];
    CallInfo call = first.call_;
    call.bytes = 0;
    MessageCounts counts;
    Tensors tensors;
    for (const CheckedMessage* each : checked) {
      call.bytes += each->call_.bytes;
      ++(each->message_.is_send ? counts.sent : counts.received);
      tensors.push_back(*each->tensor_);
    }
    const auto on_backend = [&](GpuBackend& backend) {
      Staging staging(/*on_cpu=*/false);
      std::vector<Message> messages;
      for (CheckedMessage* each : checked) {
        Message& message = messages.emplace_back(each->message_);
        const at::Tensor& tensor = *each->tensor_;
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

/// Each row has the fields of Python's `P2POp`.
std::vector<Work> start_batch(Given a) {
  using bindings::from_value;
  std::vector<P2POp> ops;
  ProcessGroup group;
  for (const c10::IValue& row : a.get<std::vector<c10::IValue>>(Arg::Other)) {
    bindings::expect_type(row.isTuple() || row.isList());
    const auto fields = row.isTuple() ? row.toTupleRef().elements().asArrayRef() : row.toListRef();
    bindings::expect_type(fields.size() == 6);
    const std::string& op = from_value<std::string>(fields[0]);
    if (op != "isend" && op != "irecv")
      throw InvalidArgument("a message of a batch is an isend or an irecv, not ", quote(op));
    if (ops.empty()) group = bindings::to_handle(fields[3]);
    if (bindings::to_handle(fields[3]).name() != group.name())
      throw InvalidArgument("the messages of a batch must be on one group");
    ops.push_back(
        {op == "isend" ? Send : Receive, from_value<at::Tensor>(fields[1]),
         either_rank("peer", from_value<MaybeInt>(fields[2]), from_value<MaybeInt>(fields[5])),
         from_value<int64_t>(fields[4])});
  }
  return batch_isend_irecv(ops, group, a.timeout());
}

CallSpec message_call(const char* name, std::vector<Parameter> parameters, const char* result,
                      CallKind kind, Marks marks = Marks::Received) {
  return {name, std::move(parameters), result, kind, /*is_collective=*/false, marks};
}

const Parameter kTag{Arg::Number, "int tag=0"};
const std::vector kSending{reads("tensor"), kDst, kGroup, kTag, kGroupDst, kTimeout};
const std::vector kReceiving{writes("tensor"), kSrc, kGroup, kTag, kGroupSrc, kTimeout};

}  // namespace

const CallSpec& kSend =
    declare(message_call("send", kSending, "NoneType", CallKind::InPlace),
            [](Given a) { return send(a.input(), a.dst(), a.message_options()); });

[[gnu::flatten]] void send(const at::Tensor& tensor, Rank dst, const MessageOptions& options) {
  if (is_idle(options.group)) return;
  const ProfiledScope profiled("send");
  const ShortPath path("send", options);
  if (path.try_move(path.message(Send, tensor, dst))) return;
  CheckedMessage("send", Send, tensor, dst, options).complete();
}

const CallSpec& kRecv =
    declare(message_call("recv", kReceiving, "int", CallKind::InPlace),
            [](Given a) { return recv(a.output(), a.src_if_any(), a.message_options()); });

[[gnu::flatten]] int recv(const at::Tensor& tensor, std::optional<Rank> src,
                          const MessageOptions& options) {
  if (is_dry_run(options.group)) [[unlikely]] {
    if (src && src->is_global) return static_cast<int>(src->value);
    // Such a handle sends nothing even if its group is live, so nothing would come.
    if (const auto* members = options.group.members()) {
      if (src && src->value >= 0 && src->value < std::ssize(*members))
        return (*members)[src->value];
      throw InvalidArgument("a traced recv on ", quote(options.group.name()),
                            " needs one of its members as the source");
    }
  }
  if (options.group.is_inert()) return -1;
  const ProfiledScope profiled("recv");
  const ShortPath path("recv", options);
  const auto message = src ? path.message(Receive, tensor, *src) : std::nullopt;
  if (message && path.try_move(message)) return path.global_rank(*message);
  return CheckedMessage("recv", Receive, tensor, src, options).complete();
}

const CallSpec& kIsend =
    declare(message_call("isend", kSending, "Work", CallKind::Eager),
            [](Given a) { return isend(a.input(), a.dst(), a.message_options()); });

Work isend(const at::Tensor& tensor, Rank dst, const MessageOptions& options) {
  const ProfiledScope profiled("isend");
  return options.group.is_inert() ? Work()
                                  : CheckedMessage("isend", Send, tensor, dst, options).start();
}

const CallSpec& kIrecv =
    declare(message_call("irecv", kReceiving, "Work", CallKind::Eager),
            [](Given a) { return irecv(a.output(), a.src_if_any(), a.message_options()); });

Work irecv(const at::Tensor& tensor, std::optional<Rank> src, const MessageOptions& options) {
  const ProfiledScope profiled("irecv");
  return options.group.is_inert() ? Work()
                                  : CheckedMessage("irecv", Receive, tensor, src, options).start();
}

const CallSpec& kSendRecv =
    declare(message_call("send_recv",
                         {reads("send_tensor"),
                          {Arg::Dst, "int? dst"},
                          writes("recv_tensor"),
                          kSrc,
                          kGroup,
                          kTag,
                          kGroupDst,
                          kGroupSrc,
                          kTimeout},
                         "NoneType", CallKind::InPlace, Marks::AllOutputs),
            [](Given a) {
              return send_recv(a.input(), a.dst(), a.output(), a.src(), a.message_options());
            });

[[gnu::flatten]] void send_recv(const at::Tensor& send_tensor, Rank dst,
                                const at::Tensor& recv_tensor, Rank src,
                                const MessageOptions& options) {
  if (is_idle(options.group)) return;
  const ProfiledScope profiled("send_recv");
  const ShortPath path("send_recv", options);
  const auto incoming = path.message(Receive, recv_tensor, src);
  if (incoming && path.try_move(path.message(Send, send_tensor, dst))) {
    if (!path.try_move(incoming))
      CheckedMessage("send_recv", Receive, recv_tensor, src, options).complete();
    return;
  }
  // A send is quicker if it knows of the receive.
  std::array pair{CheckedMessage("send_recv", Receive, recv_tensor, src, options),
                  CheckedMessage("send_recv", Send, send_tensor, dst, options)};
  CheckedMessage::complete_together(pair);
}

const CallSpec& kSendRecvBatch =
    declare(message_call("send_recv_batch",
                         {reads("send_tensors", Form::List),
                          {Arg::SplitSizes, "int[]? dsts"},
                          writes("recv_tensors", Form::List),
                          {Arg::JoinSizes, "int[]? srcs"},
                          kGroup,
                          kTag,
                          kTimeout},
                         "NoneType", CallKind::InPlace, Marks::AllOutputs),
            [](Given a) {
              return send_recv_batch(a.inputs(), a.sizes(Arg::SplitSizes), a.outputs(),
                                     a.sizes(Arg::JoinSizes), a.message_options());
            });

void send_recv_batch(const Tensors& send_tensors, const std::vector<int64_t>& dsts,
                     const Tensors& recv_tensors, const std::vector<int64_t>& srcs,
                     const MessageOptions& options) {
  if (send_tensors.size() != dsts.size() || recv_tensors.size() != srcs.size())
    throw InvalidArgument("send_recv_batch needs one rank for each tensor");
  if (is_idle(options.group)) return;
  std::vector<P2POp> ops;
  ops.reserve(srcs.size() + dsts.size());
  for (size_t i = 0; i < srcs.size(); ++i)
    ops.push_back({Receive, recv_tensors[i], srcs[i], options.tag});
  for (size_t i = 0; i < dsts.size(); ++i)
    ops.push_back({Send, send_tensors[i], dsts[i], options.tag});
  wait_all(batch_isend_irecv(ops, options.group, options.timeout));
}

const CallSpec& kBatch = declare(
    message_call(
        "batch_isend_irecv",
        {{Arg::Other,
          "(str, Tensor, int?, Union(str, ProcessGroup, NoneType), int, int?)[] p2p_op_list"},
         kTimeout},
        "Work[]", CallKind::Eager),
    start_batch);

std::vector<Work> batch_isend_irecv(const std::vector<P2POp>& ops, const ProcessGroup& group,
                                    Duration timeout) {
  if (group.is_inert()) return std::vector<Work>(ops.size());
  const ProfiledScope profiled("batch_isend_irecv");
  std::vector<CheckedMessage> checked;
  checked.reserve(ops.size());
  for (const P2POp& op : ops) {
    checked.emplace_back("batch_isend_irecv", op.kind, op.tensor, op.peer,
                         MessageOptions{group, op.tag, timeout});
  }
  return CheckedMessage::start_together(checked);
}

}  // namespace dist_c10d
