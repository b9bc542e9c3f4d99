// The two ways in which a group runs a collective on the CPU: on the caller's thread, and from its
// queue.
#include <utility>

#include "base/limits.h"
#include "group/cpu_call.h"
#include "group/group.h"

namespace dist_c10d {

void Group::begin_record() {
  if (const CallInfo* call = std::exchange(unrecorded_, nullptr)) ticket_ = recorder_.begin(*call);
}

Group::Outcome Group::execute(const CallInfo& call, JobRef job) {
  Backend& backend = *backends_.cpu;
  // The record would be a tenth of a small call in shared memory, so there it waits for an idle
  // moment.
  constexpr int64_t kSmallBytes = 4096;
  const bool is_quick = has_idle_moments_ && call.device.is_cpu() && call.bytes <= kSmallBytes;
  unrecorded_ = &call;
  if (!is_quick) begin_record();

  Outcome outcome;
  Ticks waited = 0;
  if (watch_->has_failed()) [[unlikely]] {
    outcome.error = watch_->cause();
  } else {
    watch_->enter(call.number, call.timeout);
    try {
      waited = job(backend);
    } catch (...) {
      outcome = diagnose(std::current_exception(), call);
    }
    watch_->finish(call.number);
  }

  begin_record();
  if (is_quick && waited == 0 && !outcome.error && !hooks_->any()) [[likely]] {
    recorder_.end_quick_call(ticket_, call.bytes);
  } else {
    record(ticket_, call, waited, outcome);
  }
  return outcome;
}

bool Group::try_run(CallInfo& call, JobRef job) {
  if (!may_block_here(*backends_.cpu) || !sequencer_.try_take_turn()) return false;
  call.number = ++issued_;
  const Outcome outcome = execute(call, job);
  sequencer_.end_turn();
  if (outcome.error) [[unlikely]]
    throw_if_failed(call, outcome);
  return true;
}

Work Group::enqueue(CallInfo call, Job job, Tensors results) {
  call.number = ++issued_;
  auto pending = make_pending(call, kAnyPeer, std::move(results));
  // The time in the queue counts too.
  const uint64_t alarm = watch_->set_alarm({call.number}, call.timeout);
  sequencer_.enqueue([self = shared_from_this(), job = std::move(job), pending, alarm] {
    Outcome outcome = self->execute(pending->call(), job);
    self->watch_->cancel_alarm(alarm);
    pending->finish(std::move(outcome.error));
    self->sequencer_.end_turn();
    pending->complete_future();
  });
  return Work(std::move(pending));
}

void Group::refuse(CallInfo call, const std::string& reason) {
  if (!backends_.cpu && !backends_.gpu) return;
  const std::string text = c10::str(call.name, " (", reason, ")");
  // Nobody waits for a refusal, so it has no deadline. The calls behind it have theirs.
  call = {.name = "refusal", .number = ++issued_, .timeout = kLongestTimeout};
  // The others may have taken the call to their GPUs, where nothing compares calls.
  if (backends_.gpu) watch_->announce_refusal(call.number, text);
  if (!backends_.cpu) {
    watch_->enter(call.number, call.timeout);
    watch_->finish(call.number);
    return;
  }
  const auto job = [size = size(), timeout = spec_.timeout, text](Backend& backend) {
    return backend.run({.primitive = Primitive::Refusal,
                        .sends = Blocks(size),
                        .receives = Blocks(size),
                        .name = text.c_str(),
                        .timeout = timeout});
  };
  ++refusals_;
  sequencer_.enqueue([self = shared_from_this(), call, job] {
    self->execute(call, job);
    --self->refusals_;
    self->sequencer_.end_turn();
  });
}

}  // namespace dist_c10d
