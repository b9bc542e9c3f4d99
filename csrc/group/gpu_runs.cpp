// How a group launches collectives and messages on GPU streams.
#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>

#include "backend/streams.h"
#include "base/background.h"
#include "group/group.h"
#include "group/launched_call.h"

namespace dist_c10d {
namespace {

std::shared_ptr<Launch> launch_on(const c10::Stream& stream, int peer) {
  return make_shared_unless_forked<Launch>(peer, stream,
                                           capture_id(current_stream(stream.device())));
}

}  // namespace

void Group::check_launches() {
  launches_->poll();
  watch_->catch_up();
  watch_->tick();
  if (const auto cause = watch_->cause()) throw_error(cause->kind, cause->detail);
}

bool Group::awaits_launched_collectives() const {
  return launched_ != 0 || watch_->has_failed() ||
         (launches_ && sends_ + receives_ != 0 && !backends_.gpu->ledger().have_messages_agreed());
}

void Group::check_launches_were_sound() const {
  if (!launches_) return;
  launches_->poll();  // At exit, `close` has not waited for the launches to end.
  if (const auto cause = launches_->unreported_failure())
    raise({.name = "an earlier call"}, *cause);
}

at::Tensor Group::read_on_cpu(const at::Tensor& result, const char* call) {
  if (!is_on_stream(result.device())) return result.cpu();
  check_not_captured(result.device(), call);
  const CallInfo info{.name = call, .device = result.device()};
  try {
    launches_->wait_for_collectives();
  } catch (...) {
    throw_if_failed(info, diagnose(std::current_exception(), info));
  }
  return result.cpu();
}

void Group::wait_for_turn(const CallInfo& call) {
  // Calls that are queued for the CPU come first.
  const auto take_turn = [&] {
    return collectives_ + refusals_ == 0 && !is_launching_.exchange(true);
  };
  if (take_turn()) return;
  const ScopedAlarm alarm(*watch_, {issued_ + 1}, call.timeout);
  try {
    Deadline(kLongestTimeout, [&] { check_launches(); }).poll_until([&] {
      return poll() && take_turn();
    });
  } catch (...) {
    throw_if_failed(call, diagnose(std::current_exception(), call));
  }
}

void Group::follow_launches(c10::Device device) {
  wait_for_turn({.name = "a functional call", .timeout = spec_.timeout});
  const auto end_turn = c10::make_scope_exit([&] { is_launching_ = false; });
  const c10::Stream stream = current_stream(device);
  if (last_launched_ && last_launched_->stream != stream && capture_id(stream) == 0)
    last_launched_->end->block(stream);
}

Work Group::launch(CallInfo call, c10::function_ref<void()> job, LaunchOptions options) {
  constexpr int kEveryone = GpuBackend::kEveryone;
  const auto launch = launch_on(options.is_aside ? backends_.gpu->stream_for(kEveryone, call.device)
                                                 : current_stream(call.device),
                                kEveryone);
  wait_for_turn(call);
  const auto end_turn = c10::make_scope_exit([&] {
    watch_->finish(call.number);
    is_launching_ = false;
  });
  call.number = ++issued_;
  // A graph can depend only on its own work, and nothing else can depend on that.
  std::shared_ptr<Launch>& previous = launch->capture == 0 ? last_launched_ : last_captured_;
  Work work = start_launch(call, launch, {}, std::move(options), [&] {
    watch_->enter(call.number, call.timeout);
    if (previous && previous->stream != launch->stream && previous->capture == launch->capture) {
      previous->end->block(launch->stream);
    }
    job();
    return -1;
  });
  previous = launch;
  return work;
}

Work Group::launch_messages(const CallInfo& call, int peer, MessageCounts counts,
                            c10::function_ref<int(GpuBackend&)> transfer, Tensors tensors) {
  const auto launch = launch_on(backends_.gpu->stream_for(peer, call.device), peer);
  launch->is_optional = counts.sent == 0;
  return start_launch(call, launch, counts, {.used = tensors, .results = tensors}, [&] {
    const int other_end = transfer(*backends_.gpu);
    return counts.received == 0 ? -1 : global_rank(other_end);
  });
}

Work Group::start_launch(const CallInfo& call, const std::shared_ptr<Launch>& launch,
                         MessageCounts counts, LaunchOptions options,
                         c10::function_ref<int()> job) {
  const Awaited awaited{call.number, call.number == 0 ? launch->peer : kAnyPeer};
  std::shared_ptr<LaunchedCall> pending;
  if (options.results) {
    pending = make_shared_unless_forked<LaunchedCall>(
        PendingCall::Setup{call, name(), watch_, awaited, *std::move(options.results)}, launches_,
        launch, std::move(options.used), options.blocks_cpu);
  }

  const Recorder::Ticket ticket = recorder_.begin(call);
  std::atomic<int>& in_flight = call.number != 0   ? launched_
                                : counts.sent != 0 ? sends_
                                                   : receives_;
  ++in_flight;
  launch->alarm = watch_->begin_launch(awaited, counts, call.timeout);
  Outcome outcome;
  try {
    launches_->begin();
    if (watch_->has_failed()) check_launches();
    const c10::Stream issuing = current_stream(call.device);
    if (issuing != launch->stream) end_of(issuing).block(launch->stream);
    const c10::StreamGuard on_stream(launch->stream);
    int source_rank = -1;
    const auto run_job = [&] { source_rank = job(); };
    launch->capture == 0
        ? run_job()
        : launches_->replays().capture(launch->peer, launch->stream, call.timeout, run_job);
    launch->position = backends_.gpu->ledger().position(launch->peer);
    launch->end = end_of(launch->stream);
    if (pending) pending->launched(source_rank);
  } catch (...) {
    outcome = diagnose(std::current_exception(), call);
  }

  if (outcome.error || launch->capture != 0) {
    launches_->add(nullptr);
    watch_->cancel_alarm(launch->alarm);
    --in_flight;
    if (const auto completed = record(ticket, call, {}, outcome.error)) hooks_->notify(*completed);
    throw_if_failed(call, outcome);
    launch->has_ended = true;
    return Work(std::move(pending));
  }
  launch->on_end = [self = shared_from_this(), ticket, call, &in_flight,
                    owed = options.blocks_cpu ? pending : nullptr](const auto& error) {
    if (const auto completed = self->record(ticket, call, {}, error))
      self->hooks_->notify(*completed);
    --in_flight;
    if (self->collectives_ != 0) self->progress_->wake();  // A barrier may be waiting for this.
    if (owed) run_in_background_or_here([owed, error] { owed->complete_future(error); });
  };
  launches_->add(launch);
  return Work(std::move(pending));
}

}  // namespace dist_c10d
