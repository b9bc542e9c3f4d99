// How a group runs a message on the CPU. Messages take no turn, so they hold up no collective.
#include "group/cpu_call.h"
#include "group/group.h"

namespace dist_c10d {

static_assert(kAnySource == kAnyPeer);

std::optional<int> Group::try_transfer(const CallInfo& call, const Message& message,
                                       c10::function_ref<void()> deliver) {
  Backend& backend = *backends_.cpu;
  if (!may_block_here(backend)) return std::nullopt;
  std::atomic<int>& in_flight = message.is_send ? sends_ : receives_;
  const Recorder::Ticket ticket = recorder_.begin(call);
  const ScopedAlarm alarm(*watch_, {.peer = message.peer}, call.timeout);
  std::optional<int> peer;
  Outcome outcome;
  ++in_flight;
  try {
    peer = backend.try_transfer(message);
    if (peer) deliver();
  } catch (...) {
    outcome = diagnose(std::current_exception(), call);
  }
  --in_flight;
  if (!peer && !outcome.error) {
    recorder_.withdraw(ticket);
    return std::nullopt;
  }
  record(ticket, call, 0, outcome);
  throw_if_failed(call, outcome);
  return global_rank(*peer);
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
    backends_.cpu->post(message, done);
  } catch (const Error&) {
    done(message.peer, std::current_exception());
    pending->wait(kDefaultTimeout);
  }
  return Work(std::move(pending));
}

}  // namespace dist_c10d
