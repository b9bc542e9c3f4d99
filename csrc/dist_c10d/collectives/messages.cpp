#include "dist_c10d/messages.h"

#include "dist_c10d/collectives/call.h"
#include "dist_c10d/frontend/frontend.h"
#include "dist_c10d/trace/profiler.h"

namespace dist_c10d {
namespace {

/// A message whose arguments have been checked. The tensor must outlive it.
class Transfer {
 public:
  enum class Direction : uint8_t { Send, Receive };

  Transfer(const char* name, Direction direction, const at::Tensor& tensor,
           std::optional<Rank> peer, const MessageOptions& options)
      : profiled_(name),
        group_(Frontend::current().get(options.group.name())),
        call_(*group_, name, false),
        tensor_(tensor) {
    group_->check_healthy(call_.info());
    message_.is_send = direction == Direction::Send;
    message_.tag = options.tag;
    try {
      call_.begin(options.group, options.timeout);
      message_.is_send ? call_.reads(tensor) : call_.writes(tensor);
      if (peer) message_.peer = call_.root(*peer);
      if (message_.peer == call_.rank())
        throw InvalidArgument("rank ", call_.info().root, " cannot exchange a message with itself");
      if (call_.size() == 1) throw InvalidArgument("the group has no other member");
      if (options.tag < 0 || options.tag > INT32_MAX)
        throw InvalidArgument("a tag must be from 0 to ", INT32_MAX, ", not ", options.tag);
      call_.accept();
    } catch (const Error& error) {
      call_.raise(error);
    }
    message_.dtype = tensor.scalar_type();
    message_.timeout = call_.info().timeout;
  }

  bool is_on_stream() const { return group_->is_on_stream(tensor_.device()); }
  bool is_to_higher_rank() const { return message_.peer > call_.rank(); }

  /// Returns the global rank of a receive's source.
  int complete() {
    if (!is_on_stream()) {
      Staging staging(/*on_host=*/true);
      stage(staging, tensor_);
      if (const auto peer = group_->try_transfer(call_.info(), message_, [&] { staging.commit(); }))
        return *peer;
    }
    return start().source_rank();
  }

  Work start() {
    if (is_on_stream()) {
      const auto transfer = [&](Backend& backend) {
        Staging staging(/*on_host=*/false);
        stage(staging, tensor_);
        const int peer = backend.try_transfer(message_).value();
        staging.commit();
        return peer;
      };
      return group_->launch_message(call_.info(), {.peer = message_.peer}, message_.is_send,
                                    transfer, tensor_);
    }
    const auto staging = std::make_shared<Staging>(/*on_host=*/true);
    stage(*staging, staging->keep(tensor_));
    return group_->post(call_.info(), message_, [staging] { staging->commit(); }, {tensor_});
  }

 private:
  void stage(Staging& staging, const at::Tensor& tensor) {
    message_.block = message_.is_send ? staging.read(tensor) : staging.write(tensor);
  }

  ProfiledScope profiled_;
  std::shared_ptr<Group> group_;
  Call call_;
  const at::Tensor& tensor_;
  Message message_;
};

using enum Transfer::Direction;

}  // namespace

void send(const at::Tensor& tensor, Rank dst, const MessageOptions& options) {
  if (!options.group.is_inert()) Transfer("send", Send, tensor, dst, options).complete();
}

int recv(const at::Tensor& tensor, std::optional<Rank> src, const MessageOptions& options) {
  return options.group.is_inert() ? -1 : Transfer("recv", Receive, tensor, src, options).complete();
}

Work isend(const at::Tensor& tensor, Rank dst, const MessageOptions& options) {
  return options.group.is_inert() ? Work() : Transfer("isend", Send, tensor, dst, options).start();
}

Work irecv(const at::Tensor& tensor, std::optional<Rank> src, const MessageOptions& options) {
  return options.group.is_inert() ? Work()
                                  : Transfer("irecv", Receive, tensor, src, options).start();
}

void send_recv(const at::Tensor& send_tensor, Rank dst, const at::Tensor& recv_tensor, Rank src,
               const MessageOptions& options) {
  if (options.group.is_inert()) return;
  const bool may_overlap =
      send_tensor.defined() && recv_tensor.defined() && send_tensor.is_alias_of(recv_tensor);
  const at::Tensor outgoing = may_overlap ? send_tensor.detach().clone() : send_tensor;
  Transfer sending("send_recv", Send, outgoing, dst, options);
  Transfer receiving("send_recv", Receive, recv_tensor, src, options);
  // NCCL runs a pair's messages in the order given. In any cycle, some member then receives first.
  const bool sends_first = !sending.is_on_stream() || sending.is_to_higher_rank();
  const Work first = (sends_first ? sending : receiving).start();
  wait_all({first, (sends_first ? receiving : sending).start()});
}

}  // namespace dist_c10d
