#include "dist_c10d/work.h"

#include <ATen/core/jit_type.h>

#include "group/pending_call.h"
#include "group/profiler.h"

namespace dist_c10d {

void Work::wait(Duration timeout) const {
  if (!call_) return;
  const ProfiledScope profiled("wait");
  call_->wait(timeout);
}

bool Work::wait_for(Duration limit) const {
  const Duration resolved = resolve_timeout(limit, Duration::zero());
  if (call_ && !call_->ends_within(resolved)) return false;
  wait();
  return true;
}

bool Work::is_completed() const { return !call_ || call_->is_completed(); }

Tensors Work::result() const {
  wait();
  return call_ ? call_->results() : Tensors();
}

int Work::source_rank() const {
  wait();
  return call_ ? call_->source_rank() : -1;
}

c10::intrusive_ptr<c10::ivalue::Future> Work::get_future() const {
  if (call_) return call_->future();
  auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
  future->markCompleted(Tensors());
  return future;
}

void wait_all(const std::vector<Work>& works, Duration timeout) {
  const Deadline deadline(resolve_timeout(timeout, {}));
  std::exception_ptr first_error;
  for (const Work& work : works) {
    try {
      work.wait(timeout == kDefaultTimeout ? timeout : deadline.remaining());
    } catch (const Error&) {
      if (!first_error) first_error = std::current_exception();
    }
  }
  if (first_error) std::rethrow_exception(first_error);
}

}  // namespace dist_c10d
