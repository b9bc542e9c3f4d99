#include "interop/torch_work.h"

#include <algorithm>

#include "base/text.h"
#include "base/waiting.h"
#include "dist_c10d/setup.h"

namespace dist_c10d {
namespace {

c10d::WorkResult result_of(const std::exception_ptr& error) {
  try {
    if (error) std::rethrow_exception(error);
    return c10d::WorkResult::SUCCESS;
  } catch (const Timeout&) {
    return c10d::WorkResult::TIMEOUT;
  } catch (const std::exception&) {
    return c10d::WorkResult::COMM_ERROR;
  }
}

}  // namespace

bool TorchWork::has_ended() const {
  return std::ranges::all_of(works_, &dist_c10d::Work::is_completed);
}

void TorchWork::finish() const {
  if (works_.size() == 1) return works_[0].wait(wait_timeout_);
  if (!works_.empty()) wait_all(works_, wait_timeout_);
}

void TorchWork::finish_within(Duration timeout) const {
  const Deadline deadline(resolve_timeout(timeout, {}));
  for (const dist_c10d::Work& work : works_) {
    if (work.wait_for(deadline.remaining())) continue;
    throw Timeout("a call on ", quote(group_.name()), " has not ended after ", describe(timeout),
                  "; it carries on, and can be waited for again");
  }
}

bool TorchWork::wait(Duration timeout) {
  with_standard_exceptions([&] { timeout > kNoTimeout ? finish_within(timeout) : finish(); });
  event_.end();
  c10d::Work::synchronize();  // Tells c10d's functional collectives that this was waited for.
  return true;
}

std::exception_ptr TorchWork::exception() const {
  try {
    if (has_ended()) wait_all(works_);
  } catch (const Error&) {
    return std::current_exception();
  }
  return nullptr;
}

int TorchWork::sourceRank() const {
  if (works_.size() != 1) return -1;
  const int source = with_standard_exceptions([&] {
    finish();
    return works_[0].source_rank();
  });
  return source < 0 ? source : get_group_rank(group_, source);
}

Tensors TorchWork::result() {
  wait(kNoTimeout);
  return results_;
}

c10::intrusive_ptr<c10::ivalue::Future> TorchWork::getFuture() {
  if (works_.size() == 1) return works_[0].get_future();
  wait(kNoTimeout);
  std::vector<c10::Device> devices;
  if (!results_.empty() && results_[0].is_cuda()) devices.push_back(results_[0].device());
  auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), devices);
  future->markCompleted(results_);
  return future;
}

c10::intrusive_ptr<c10::ivalue::Future> TorchWork::getFutureResult() {
  // The future of a call on a GPU completes at its launch, and so says nothing of its end.
  if (!std::ranges::all_of(results_, &at::Tensor::is_cpu)) return c10d::Work::getFutureResult();
  const auto to_result = [](c10::ivalue::Future& ended) {
    return c10::IValue(static_cast<int64_t>(result_of(ended.exception_ptr())));
  };
  return getFuture()->then(to_result, c10::IntType::get());
}

}  // namespace dist_c10d
