#include "dist_c10d/data_parallel.h"

#include <torch/csrc/distributed/c10d/logger.hpp>
#include <torch/csrc/distributed/c10d/reducer.hpp>

#include "dist_c10d/interop.h"
#include "dist_c10d/training.h"

namespace dist_c10d {
namespace {

/// torch 2.11 added a parameter.
template <class... Args>
std::shared_ptr<c10d::Reducer> make_reducer(const Args&... args) {
  if constexpr (std::is_constructible_v<c10d::Reducer, Args...>) {
    return std::make_shared<c10d::Reducer>(args...);
  } else {
    return std::make_shared<c10d::Reducer>(args..., std::vector<int64_t>());
  }
}

/// A reducer uses its logger, without looking if it has one, when the unused parameters change.
std::shared_ptr<c10d::Reducer> with_logger(const std::shared_ptr<c10d::Reducer>& reducer) {
  const auto owner = std::make_shared<c10d::Logger>(reducer);
  reducer->set_logger(owner);
  return {owner, reducer.get()};
}

}  // namespace

DataParallel::DataParallel(const Tensors& parameters, const DataParallelOptions& options)
    : DataParallel(parameters, {}, options) {}

DataParallel::DataParallel(const Tensors& parameters, const Tensors& buffers,
                           const DataParallelOptions& options) {
  if (options.bucket_bytes < 1) throw InvalidArgument("bucket_bytes must be positive");
  Tensors trained;
  std::unordered_set<const void*> seen;  // Tied weights are listed once for each use.
  for (const at::Tensor& parameter : parameters) {
    if (parameter.requires_grad() && seen.insert(parameter.unsafeGetTensorImpl()).second)
      trained.push_back(parameter);
  }
  if (trained.empty()) throw InvalidArgument("no parameter requires grad");
  for (const Tensors& state : {parameters, buffers}) {
    // One at a time, since tied tensors may not share a call.
    for (const at::Tensor& tensor : state)
      broadcast_parameters({tensor}, group_rank(0), {options.group});
  }

  // Gradients come roughly last parameter first. The bucket that is ready last cannot overlap with
  // anything, so it is a small one.
  const int64_t small = std::min(options.bucket_bytes, int64_t{c10d::kDefaultFirstBucketBytes});
  auto buckets = std::get<0>(c10d::compute_bucket_assignment_by_size(
      trained, {static_cast<size_t>(small), static_cast<size_t>(options.bucket_bytes)}));
  std::ranges::reverse(buckets);
  reducer_ = with_logger(
      make_reducer(trained, buckets, to_torch(options.group),
                   /*expect_sparse_gradients=*/std::vector<bool>(), options.bucket_bytes,
                   options.find_unused_parameters, /*gradient_as_bucket_view=*/false,
                   /*param_names=*/std::unordered_map<size_t, std::string>(), small,
                   /*skip_all_reduce_unused_params=*/false, /*use_python_reducer=*/false));
}

void DataParallel::backward(const at::Tensor& loss) const {
  reducer_->prepare_for_forward();
  reducer_->rebuild_buckets();
  reducer_->prepare_for_backward({loss});
  loss.backward();
  // Otherwise the optimiser would step on gradients that have not been averaged.
  try {
    reducer_->check_finalized();
  } catch (const c10::Error&) {
    throw InvalidArgument("the pass left some parameters out; set find_unused_parameters");
  }
}

}  // namespace dist_c10d
