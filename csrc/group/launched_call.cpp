#include "group/launched_call.h"

#include <c10/core/StreamGuard.h>

#include <utility>

#include "backend/streams.h"

namespace dist_c10d {

LaunchedCall::LaunchedCall(Setup setup, std::shared_ptr<LaunchTracker> tracker,
                           std::shared_ptr<Launch> launch, Tensors used, bool blocks_cpu)
    : PendingCall(std::move(setup)),
      tracker_(std::move(tracker)),
      launch_(std::move(launch)),
      issuing_stream_(current_stream(launch_->stream.device())),
      blocks_cpu_(blocks_cpu),
      future_(new_future()) {
  if (launch_->stream != issuing_stream_) held_ = std::move(used);
}

LaunchedCall::~LaunchedCall() {
  if (launch_->has_ended && !launch_->error && launch_->capture == 0) return;
  const c10::impl::VirtualGuardImpl api(launch_->stream.device_type());
  for (const at::Tensor& tensor : held_) {
    api.recordDataPtrOnStream(tensor.storage().data_ptr(), launch_->stream);
  }
}

void LaunchedCall::launched(int source_rank) {
  source_rank_ = source_rank;
  if (blocks_cpu_) return;
  // A future orders its users after the stream on which it completes, as far as that has got.
  const c10::StreamGuard guard(launch_->stream);
  settle(*future_, std::nullopt);
}

std::optional<Cause> LaunchedCall::known_error() const {
  if (launch_->has_ended) return launch_->error;
  return setup_.watch->has_failed() ? setup_.watch->cause() : std::nullopt;
}

void LaunchedCall::check_not_in_graph() const {
  if (launch_->capture == 0) return;
  raise(
      {ErrorKind::Unavailable, "the call is part of a CUDA graph, so the CPU cannot wait for it"});
}

void LaunchedCall::report(const Cause& cause) const {
  tracker_->note_reported();
  raise(cause);
}

void LaunchedCall::wait_on_cpu(Duration timeout) {
  check_not_in_graph();
  const auto alarm = alarm_for(timeout);
  try {
    tracker_->wait(*launch_);
  } catch (const embedding::Interrupt&) {
    tracker_->note_reported();
    setup_.watch->fail(setup_.watch->interruption());
    throw;
  }
  if (launch_->error) park_if_exiting();
}

void LaunchedCall::wait(Duration timeout) {
  check_not_forked();
  launch_->is_optional = false;
  const c10::Stream stream = current_stream(launch_->stream.device());
  const uint64_t capture = capture_id(stream);
  // A graph cannot depend on work outside it, so that has to be finished.
  const bool is_outside_graph = capture != 0 && launch_->capture == 0;
  if (timeout != kDefaultTimeout || blocks_cpu_ || is_outside_graph) wait_on_cpu(timeout);

  // Also after an error, since an aborted kernel may still be writing.
  const bool can_order =
      launch_->capture == 0 ? capture == 0 : capture_id(launch_->stream) == launch_->capture;
  if (can_order) launch_->end->block(stream);
  if (can_order && stream == issuing_stream_) {
    MutexLock lock(mutex_);
    const Tensors released = std::exchange(held_, {});
    lock.unlock();  // Dropping a tensor may take Python's lock.
  }
  if (const auto error = known_error()) report(*error);
}

bool LaunchedCall::ends_within(Duration limit) {
  return Deadline(limit).poll_until([&] { return is_completed(); });
}

bool LaunchedCall::is_completed() {
  check_not_forked();
  check_not_in_graph();
  if (!launch_->has_ended) tracker_->poll();
  if (!launch_->has_ended) return false;
  if (launch_->error) report(*launch_->error);
  return true;
}

PendingCall::Future LaunchedCall::future() {
  check_not_forked();
  launch_->is_optional = false;
  const auto error = known_error();
  if (!error) return future_;
  Future failed = new_future();
  settle(*failed, error);
  return failed;
}

}  // namespace dist_c10d
