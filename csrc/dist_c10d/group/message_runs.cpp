// How a group runs a message. Messages take no turn, so they hold up no collective.
#include <c10/core/StreamGuard.h>

#include "dist_c10d/group/group.h"
#include "dist_c10d/group/pending_call.h"
#include "dist_c10d/group/streams.h"

namespace dist_c10d {

static_assert(kAnySource == kAnyPeer);

std::optional<int> Group::try_transfer(const CallInfo& call, const Message& message,
                                       c10::function_ref<void()> deliver) {
  Backend& backend = *backends_.host;
  if (!may_block_here(backend)) return std::nullopt;
  std::optional<int> peer;
  transfer_here(call, {.peer = message.peer}, message.is_send, [&] {
    peer = backend.try_transfer(message);
    if (peer) deliver();
    return peer.has_value();
  });
  return peer ? std::optional(global_rank(*peer)) : std::nullopt;
}

Work Group::post(const CallInfo& call, const Message& message, std::function<void()> deliver,
                 Tensors results) {
  auto pending = make_pending(call, message.peer, std::move(results));
  std::atomic<int>& in_flight = message.is_send ? sends_ : receives_;
  ++in_flight;
  const MessageCallback done = [this, self = shared_from_this(), pending, &in_flight,
                                deliver = std::move(deliver), is_send = message.is_send,
                                ticket = recorder_.begin(call),
                                alarm = watch_->set_alarm({.peer = message.peer}, call.timeout)](
                                   int peer, const std::exception_ptr& error) {
    Outcome outcome;
    try {
      if (error) std::rethrow_exception(error);
      deliver();
    } catch (...) {
      outcome = diagnose(std::current_exception(), pending->call());
    }
    watch_->cancel_alarm(alarm);
    record(ticket, pending->call(), 0, outcome);
    pending->finish(outcome.error, is_send || outcome.error ? -1 : global_rank(peer));
    --in_flight;
    // Not on this thread: it may be the one that a callback's own receive would need.
    if (pending->owes_future()) run_in_background([pending] { pending->complete_future(); });
  };
  try {
    backends_.host->post(message, done);
  } catch (const Error&) {
    done(message.peer, std::current_exception());
    pending->wait(kDefaultTimeout);
  }
  return Work(std::move(pending));
}

Work Group::launch_message(const CallInfo& call, Awaited awaited, bool is_send,
                           c10::function_ref<int(Backend&)> transfer, const at::Tensor& tensor) {
  const c10::Stream stream = branch_stream(call.device, {&tensor});
  const c10::StreamGuard on_stream(stream);
  int peer = kAnyPeer;
  transfer_here(call, awaited, is_send, [&] {
    peer = transfer(*backends_.device);
    return true;
  });
  auto pending = make_pending(call, peer, {tensor});
  pending->finish_at(stream, is_send ? -1 : global_rank(peer));
  return Work(std::move(pending));
}

void Group::transfer_here(const CallInfo& call, Awaited awaited, bool is_send,
                          c10::function_ref<bool()> attempt) {
  std::atomic<int>& in_flight = is_send ? sends_ : receives_;
  const Recorder::Ticket ticket = recorder_.begin(call);
  const ScopedAlarm alarm(*watch_, awaited, call.timeout);
  Outcome outcome;
  bool took_place = true;
  ++in_flight;
  try {
    took_place = attempt();
  } catch (...) {
    outcome = diagnose(std::current_exception(), call);
  }
  --in_flight;
  if (!took_place) return recorder_.withdraw(ticket);
  record(ticket, call, 0, outcome);
  throw_if_failed(call, outcome);
}

}  // namespace dist_c10d
