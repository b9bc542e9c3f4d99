// How a group's calls on the CPU begin and end. In between they are the progress engine's.
#include <algorithm>
#include <array>

#include "group/group.h"
#include "group/pending_call.h"

namespace dist_c10d {
namespace {

/// Stands in for a call that this member would not make.
class Refusal final : public CollectiveRequest {
 public:
  Refusal(CpuBackend& backend, std::string text, int size, Duration timeout)
      // Nobody waits for it, so it has no deadline. The calls behind it have theirs.
      : CollectiveRequest({.name = "refusal", .timeout = kLongestTimeout}),
        backend_(backend),
        text_(std::move(text)),
        collective_{.primitive = Primitive::Refusal,
                    .sends = Blocks(size),
                    .receives = Blocks(size),
                    .name = text_.c_str(),
                    .timeout = timeout} {}

  bool advance() override {
    if (!std::exchange(is_posted_, true)) backend_.post(collective_);
    return backend_.advance_collective();
  }

 private:
  CpuBackend& backend_;
  const std::string text_;
  const Collective collective_;
  bool is_posted_ = false;
};

}  // namespace

/// An asynchronous call on the CPU.
class CpuCall final : public PendingCall, public std::enable_shared_from_this<CpuCall> {
 public:
  CpuCall(Setup setup, std::weak_ptr<Group> group, std::shared_ptr<CallbackQueue> callbacks)
      : PendingCall(std::move(setup)), group_(std::move(group)), callbacks_(std::move(callbacks)) {}

  /// From here on nothing touches the call's tensors.
  void finish(std::optional<Cause> error, int source_rank, Request::Epilogue epilogue) {
    MutexLock lock(mutex_);
    error_ = std::move(error);
    source_rank_ = source_rank;
    epilogue_.store(epilogue, std::memory_order_relaxed);
    is_finished_.store(true, std::memory_order_release);
    const bool has_future = future_.defined();
    lock.unlock();
    // Not on this thread: it may be the one that a callback's own calls would need.
    if (has_future && !is_exiting()) complete_future_in_turn();
  }

  void wait(Duration timeout) override {
    check_not_forked();
    // An alarm fails the group, which ends the call. Waiting for that is what ensures that nothing
    // writes to the tensors after the error.
    const auto alarm = alarm_for(timeout);
    // A group outlives its requests.
    if (const auto group = is_finished_ ? nullptr : group_.lock()) {
      group->progress().wait([&] { return is_finished_.load(std::memory_order_acquire); });
    }
    if (error_) park_if_exiting();
    was_awaited_.store(true, std::memory_order_relaxed);
    run_epilogue();
    // So that the future is never behind its work. It completes before its callbacks run.
    if (has_future_ && !is_exiting()) future()->wait();
    if (error_) raise(*error_);
  }

  bool ends_within(Duration limit) override {
    check_not_forked();
    if (const auto group = is_finished_ ? nullptr : group_.lock()) {
      group->progress().wait_until([&] { return is_finished_.load(); }, Clock::now() + limit);
    }
    return is_finished_;
  }

  bool is_completed() override {
    check_not_forked();
    if (const auto group = is_finished_ ? nullptr : group_.lock()) group->progress().poll();
    if (!is_finished_) return false;
    run_epilogue();
    return true;
  }

  Future future() override {
    check_not_forked();
    MutexLock lock(mutex_);
    if (future_) return future_;
    Future future = future_ = new_future();
    has_future_ = true;
    const bool is_finished = is_finished_;
    if (!is_finished && call().number != 0) callbacks_->expect(call().number);
    lock.unlock();
    if (is_finished) {
      // The future of a work that has been waited for is never behind it.
      callbacks_->lets_through(call().number, was_awaited_) ? complete_future()
                                                            : complete_future_in_turn();
    } else if (const auto group = group_.lock()) {
      group->progress().hurry();
    }
    return future;
  }

 private:
  /// Runs the future's callbacks, which may make calls of their own and wait for them.
  void complete_future() {
    run_epilogue();
    settle(*future(), error_);
  }

  void complete_future_in_turn() {
    callbacks_->add(call().number, [self = shared_from_this()] { self->complete_future(); });
  }

  void run_epilogue() {
    if (epilogue_.load(std::memory_order_relaxed) == nullptr) [[likely]]
      return;
    if (const auto epilogue = epilogue_.exchange(nullptr)) epilogue(call().name, results());
  }

  const std::weak_ptr<Group> group_;
  const std::shared_ptr<CallbackQueue> callbacks_;

  Mutex mutex_;
  std::atomic<bool> is_finished_ = false;
  std::atomic<bool> was_awaited_ = false;
  std::optional<Cause> error_;  ///< Constant once it is finished.
  std::atomic<Request::Epilogue> epilogue_ = nullptr;
  Future future_ GUARDED_BY(mutex_);
  std::atomic<bool> has_future_ = false;
};

void Group::begin(Request& request, std::atomic<int>& in_flight) {
  ++*(request.in_flight = &in_flight);
  request.ticket = recorder_.begin(request.call);
}

Work Group::make_work(Request& request, int peer, Tensors results) {
  request.is_blocking = false;
  request.work = make_shared_unless_forked<CpuCall>(
      PendingCall::Setup{
          request.call, name(), watch_, {request.call.number, peer}, std::move(results)},
      weak_from_this(), request.call.number != 0 ? collective_callbacks_ : message_callbacks_);
  return Work(request.work);
}

template <class Kind>
void Group::wait_for(std::span<Kind* const> requests) {
  const auto have_ended = [&] {
    return std::ranges::all_of(requests,
                               [](const Request* request) { return request->has_ended.load(); });
  };
  if (!have_ended()) progress_->wait(have_ended);
  for (const Request* request : requests) {
    if (request->error) [[unlikely]]
      raise(request->call, *request->error);
  }
}

void Group::run(CollectiveRequest& request) {
  progress_->post(request, [&] {
    request.call.number = ++issued_;
    begin(request, collectives_);
  });
  Request* const only = &request;
  wait_for(std::span<Request* const>(&only, 1));
}

Work Group::start(std::unique_ptr<CollectiveRequest> request, Tensors results) {
  return start(*request.release(), collectives_, std::move(results));
}

Work Group::start(CollectiveRequest& request, std::atomic<int>& in_flight, Tensors results) {
  Work work;
  progress_->post(request, [&] {
    request.call.number = ++issued_;
    work = make_work(request, kAnyPeer, std::move(results));
    begin(request, in_flight);
  });
  return work;
}

void Group::wait_for_collectives(c10::Device device) {
  if (is_on_stream(device) && launched_ != 0) return follow_launches(device);
  if (collectives_ == 0) [[likely]]
    return;
  const int64_t last = issued_;
  const ScopedAlarm alarm(*watch_, {last}, spec_.timeout);
  progress_->wait([&] { return progress_->has_passed(last); });
}

[[gnu::noinline]] void Group::refuse(const CallInfo& call, const std::string& reason) {
  if (!backends_.cpu && !backends_.gpu) return;
  const std::string text = concat(call.name, " (", reason, ")");
  const int64_t number = issued_ + 1;
  // The others may have taken the call to their GPUs, where nothing compares calls.
  if (backends_.gpu) watch_->announce_refusal(number, text);
  if (backends_.cpu) {
    start(*new Refusal(*backends_.cpu, text, size(), spec_.timeout), refusals_, {});
  } else {
    watch_->enter(++issued_, kLongestTimeout);
    watch_->finish(number);
  }
}

void Group::run(std::span<MessageRequest* const> requests) {
  for (MessageRequest* request : requests) begin(*request, request->is_send ? sends_ : receives_);
  progress_->post(requests);
  wait_for(requests);
}

Work Group::start(std::unique_ptr<MessageRequest> request, Tensors results) {
  Work work = make_work(*request, request->peer, std::move(results));
  begin(*request, request->is_send ? sends_ : receives_);
  progress_->post(std::array{request.release()});
  return work;
}

bool Group::try_move(const char* name, const Message& message) {
  if (!progress_ || hooks_->any() || CallbackQueue::may_hold_back()) return false;
  // A send is over in less time than a second reading of the clock takes.
  const Ticks start = message.is_send ? 0 : ticks_now();
  if (!progress_->try_move(message)) return false;
  const Ticks end = ticks_now();
  const CallInfo call{.name = name,
                      .bytes = std::ssize(message.block.bytes),
                      .timeout = spec_.timeout,
                      .root = spec_.global_ranks[message.peer],
                      .dtype = message.dtype};
  recorder_.add(call, message.is_send ? end : start, end);
  return true;
}

bool Group::end(Request& request) {
  if (request.exception) [[unlikely]] {
    request.error = diagnose(request.exception, request.call).error;
  } else if (request.was_abandoned) [[unlikely]] {
    park_if_exiting();
    request.error = watch_->cause();
  }
  auto completed = record(request.ticket, request.call, request.waited, request.error);
  const bool has_hooks = completed.has_value();
  if (has_hooks) hooks_->notify_or_postpone(*std::move(completed));

  std::atomic<int>& in_flight = *request.in_flight;
  if (request.is_blocking) {
    --in_flight;
    request.has_ended.store(true, std::memory_order_release);
    return has_hooks;
  }
  std::shared_ptr<CpuCall> work = std::move(request.work);
  std::optional<Cause> error = std::move(request.error);
  const int source = error || request.source == kAnyPeer ? -1 : global_rank(request.source);
  const Request::Epilogue epilogue = request.epilogue;
  delete &request;
  work->finish(std::move(error), source, epilogue);
  --in_flight;
  return has_hooks;
}

}  // namespace dist_c10d
