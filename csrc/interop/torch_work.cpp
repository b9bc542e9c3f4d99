#include "interop/torch_work.h"

#include <algorithm>

#include "base/waiting.h"
#include "dist_c10d/setup.h"

namespace dist_c10d {

bool TorchWork::has_ended() const {
  return std::ranges::all_of(works_, &dist_c10d::Work::is_completed);
}

bool TorchWork::wait(Duration timeout) {
  with_standard_exceptions(
      [&] { wait_all(works_, timeout > kNoTimeout ? timeout : kDefaultTimeout); });
  c10d::Work::synchronize();  // Tells c10d's functional collectives that this was waited for.
  return true;
}

std::exception_ptr TorchWork::exception() const {
  try {
    if (!has_ended()) return nullptr;
  } catch (const Error&) {
    return std::current_exception();
  }
  for (const dist_c10d::Work& work : works_) {
    if (auto error = work.get_future()->exception_ptr()) return error;
  }
  return nullptr;
}

int TorchWork::sourceRank() const {
  if (works_.size() != 1) return -1;
  const int source = with_standard_exceptions([&] { return works_[0].source_rank(); });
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

}  // namespace dist_c10d
