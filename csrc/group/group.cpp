// A group's identity, its errors, its record and its end.
#include "group/group.h"

#include <algorithm>
#include <array>

#include "backend/streams.h"
#include "base/process.h"
#include "group/launch_tracker.h"
#include "transport/transport.h"

namespace dist_c10d {
namespace {

GroupSpec as_connected(GroupSpec spec, const Connection& connection) {
  spec.rank = connection.rank;
  spec.global_ranks = global_ranks_of(connection.members);
  return spec;
}

}  // namespace

Group::Group(GroupSpec spec, Connection connection, std::shared_ptr<Hooks> hooks)
    : spec_(as_connected(std::move(spec), connection)),
      backends_(std::move(connection.backends)),
      id_(connection.id),
      watch_(std::make_shared<Watch>(std::move(connection.members), connection.rank,
                                     std::move(connection.overlay))),
      hooks_(std::move(hooks)),
      launches_(backends_.gpu ? std::make_shared<LaunchTracker>(watch_, backends_.gpu) : nullptr) {
  for (int member = 0; member < size(); ++member) group_ranks_[spec_.global_ranks[member]] = member;
  if (backends_.cpu) progress_.emplace(static_cast<Owner&>(*this), *backends_.cpu, *watch_);
}

void Group::open(std::function<void()> on_failure) {
  if (backends_.gpu) backends_.gpu->start([this] { check_launches(); });
  Watch::Listeners listeners;
  listeners.on_failure = [weak = weak_from_this(), cpu = backends_.cpu,
                          on_failure = std::move(on_failure)] {
    on_failure();
    if (cpu) cpu->doorbell().ring();
    run_in_background_or_here([weak] {
      if (const auto self = weak.lock()) self->interrupt_backends();
    });
  };
  listeners.on_departure = [cpu = backends_.cpu](int peer) {
    if (!cpu) return;
    cpu->note_departure(peer);
    cpu->doorbell().ring();
  };
  listeners.latest_calls = [weak = weak_from_this()] {
    const auto self = weak.lock();
    return self ? latest_of(self->recorder_.recent()) : std::vector<CallState>();
  };
  listeners.on_launch_frame = [weak = weak_from_this()](int peer, std::string_view frame) {
    const auto self = weak.lock();
    if (!self || !self->launches_) return;
    self->launches_->receive(peer, frame);
    if (self->collectives_ != 0) self->progress_->wake();  // A barrier may be waiting for this.
  };
  try {
    watch_->start(spec_.timeout, std::move(listeners),
                  hex(id_) + '\n' + quote(name()) + " on " + printable(backend_name()));
  } catch (const std::exception& error) {
    watch_->fail(watch_->own_failure(error));
    close();
    unlink({});
    throw;
  }
}

int Group::global_rank(int64_t group_rank) const {
  if (group_rank < 0 || group_rank >= size()) {
    throw InvalidArgument("group rank ", group_rank, " is outside ", quote(name()),
                          ", whose size is ", size());
  }
  return spec_.global_ranks[group_rank];
}

std::optional<int> Group::find(Rank member) const {
  const int64_t rank = member.value;
  if (rank >= 0 && rank < size() && (!member.is_global || spec_.global_ranks[rank] == rank))
    return static_cast<int>(rank);
  const auto found = member.is_global ? group_ranks_.find(rank) : group_ranks_.end();
  return found == group_ranks_.end() ? std::nullopt : std::optional(found->second);
}

int Group::group_rank(int64_t global_rank) const {
  if (const auto found = find(global_rank)) return *found;
  throw InvalidArgument("rank ", global_rank, " is not in ", quote(name()), ", whose ranks are [",
                        describe_ranks(spec_.global_ranks), "]");
}

void Group::check_expected(const ProcessGroup& handle) const {
  if (is_expected_by(handle)) return;
  const int rank_expected = handle.expected_rank();
  const int size_expected = handle.expected_size();
  const auto among = [](const std::vector<int>* ranks) {
    return ranks ? " among ranks " + describe_ranks(*ranks) : "";
  };
  throw WrongShard("the handle to ", quote(handle.name()), " expects ",
                   rank_expected < 0 ? "any rank" : concat("rank ", rank_expected),
                   size_expected < 0 ? "" : concat(" of ", size_expected), among(handle.members()),
                   ", but this process is its rank ", rank(), " of ", size(),
                   among(handle.members() ? &spec_.global_ranks : nullptr));
}

void Group::check_member(int64_t group_rank, int64_t global_rank) const {
  if (find(global_rank) == group_rank) return;
  throw WrongShard("the model expects rank ", global_rank, " to be group rank ", group_rank, " of ",
                   quote(name()), ", whose ranks are [", describe_ranks(spec_.global_ranks), "]");
}

c10::Device Group::control_device() const {
  if (backends_.cpu || !backends_.gpu) return c10::kCPU;
  const auto home = backends_.gpu->home();
  return home ? *home : c10::impl::VirtualGuardImpl(c10::kCUDA).getDevice();
}

void Group::check_serves(c10::Device device) const {
  if (backends_.cpu || is_on_stream(device)) return;
  throw Unavailable("the backend ", quote(backend_name()),
                    backends_.gpu ? " takes only CUDA tensors" : " does not communicate");
}

[[gnu::noinline]] Group::Outcome Group::diagnose(const std::exception_ptr& error,
                                                 const CallInfo& call) {
  park_if_exiting();
  try {
    std::rethrow_exception(error);
  } catch (const embedding::Interrupt&) {
    return {watch_->fail(watch_->interruption()), error};
  } catch (const Disconnected& lost) {
    return {
        watch_->fail_for_disconnection(lost.peer, lost.what(), /*in_collective=*/call.number != 0)};
  } catch (const GpuBackend::Fault& fault) {
    return {watch_->fail_for_fault(fault, fault.kind)};
  } catch (const Error& ours) {
    const Cause cause{ours.kind(), ours.detail()};
    const bool is_harmless =
        cause.kind == ErrorKind::Unavailable || (is_foreign() && cause.kind != ErrorKind::Mismatch);
    return {is_harmless ? watch_->cause().value_or(cause) : watch_->fail(cause)};
  } catch (const std::exception& other) {
    // The other members are left in the middle of the call.
    return {watch_->fail(watch_->own_failure(other))};
  }
}

std::optional<CompletedCall> Group::record(Recorder::Ticket ticket, const CallInfo& call,
                                           Clock::duration waited,
                                           const std::optional<Cause>& error) {
  const Ticks duration = recorder_.end(ticket, call.bytes, waited, error.has_value());
  if (!hooks_->any()) [[likely]]
    return std::nullopt;
  CompletedCall completed{call.name, call.number, call.bytes, TickScale().duration(duration)};
  if (error) completed.error = error->text(call.error_prefix(name()));
  return completed;
}

void Group::throw_if_failed(const CallInfo& call, const Outcome& outcome) const {
  if (outcome.interrupt && launches_) launches_->note_reported();
  if (outcome.interrupt) std::rethrow_exception(outcome.interrupt);
  if (outcome.error) raise(call, *outcome.error);
}

[[gnu::noinline]] void Group::raise(const CallInfo& call, const Cause& cause) const {
  park_if_exiting();
  if (launches_ && watch_->has_failed()) launches_->note_reported();
  throw_error(cause.kind, call.error_prefix(name()) + cause.detail);
}

void Group::tell_backends(void (Backend::*what)()) const {
  for (Backend* backend : std::array<Backend*, 2>{backends_.cpu.get(), backends_.gpu.get()}) {
    try {
      if (backend != nullptr) (backend->*what)();
    } catch (const std::exception& error) {
      TORCH_WARN("dist_c10d: could not stop the backend of ", quote(name()), ": ",
                 message_of(error));
    }
  }
}

void Group::interrupt_backends() {
  tell_backends(&Backend::interrupt);
  interruption_.done();
}

void Group::abort(const std::string& reason) {
  ++aborts_;
  if (launches_) launches_->note_reported();
  if (watch_->has_failed()) return;
  watch_->fail({ErrorKind::Aborted, reason});
  interruption_.wait_for(timing::kTimeToStop);
}

void Group::retire() {
  // The others hear of it before they see the reconnection end.
  if (!reconnections_.wait_for({})) watch_->announce(Notice::Type::Withdrawn);
  is_retired_ = true;
  reconnections_.wait_for(timing::kTimeToStop);
}

void Group::finish_pending_work(const Deadline& deadline) {
  const auto wait_until = [&](const Deadline& limit, auto done) {
    return limit.poll_until([&] { return (poll() && done()) || watch_->has_failed(); });
  };
  if (!wait_until(deadline, [&] { return !owes_calls(); })) return;
  wait_until(Deadline(std::min(timing::kTimeForRefusals, deadline.remaining())),
             [&] { return refusals_ == 0; });
  if (receives_ == 0 || watch_->has_failed()) return;
  // Otherwise two members that each have a receive left over would wait for each other.
  watch_->announce(Notice::Type::Leaving);
  wait_until(deadline, [&] { return receives_ == 0; });
}

void Group::close(bool is_rejoining) {
  if (is_closed_.exchange(true)) return;
  // The goodbye ends the tracking of launches, but not their kernels.
  const bool was_idle = is_idle();
  const bool had_failed = watch_->say_goodbye(is_rejoining);
  if (progress_) progress_->wake();
  if (had_failed) {
    interruption_.wait_for(timing::kTimeToStop);
  } else if (!was_idle || !is_idle()) {
    interrupt_backends();
  }
  // While the process exits, interrupted calls are parked where they are, still using the backends.
  const auto has_stopped = [&] { return poll() && is_idle(); };
  if (!is_exiting()) wait_uninterruptibly(has_stopped, timing::kTimeToStop);
  if (!is_exiting() || (is_idle() && has_stopped())) tell_backends(&Backend::close);
  // Otherwise the helper might be the one to close the store, and be cut off in it by an exit.
  if (progress_ && !is_exiting()) progress_->dismiss_helper();
}

GroupStats Group::stats() const {
  GroupStats stats = recorder_.totals();
  stats.id = static_cast<int64_t>(id_);
  stats.created = created_;
  return stats;
}

GroupTrace Group::trace() const {
  GroupTrace trace{name(), id_, own_global_rank(), spec_.global_ranks, {}, recorder_.recent()};
  if (const auto cause = watch_->cause()) trace.error = cause->text();
  return trace;
}

}  // namespace dist_c10d
