// Data-parallel training that averages gradients while the backward pass still runs.
#pragma once

#include <memory>

#include "dist_c10d/process_group.h"

namespace c10d {
class Reducer;
}

namespace dist_c10d {

struct DataParallelOptions {
  ProcessGroup group;
  /// Gradients travel together up to about this size.
  int64_t bucket_bytes = int64_t{25} << 20;
  /// Lets a pass leave some parameters out, at the cost of a walk of its graph and a small call.
  bool find_unused_parameters = true;
};

/// libtorch's own `c10d::Reducer`, which Python's DDP uses, on one of our groups. Every member
/// makes one for the same parameters, and calls `backward` as often as the others.
class DIST_C10D_API DataParallel {
 public:
  /// Gives every member the first one's values. Gradients must be dense.
  explicit DataParallel(const Tensors& parameters, const DataParallelOptions& options = {});

  /// For a `torch::nn::Module` or a `torch::jit::Module`. Its buffers are broadcast too, once.
  template <class Module>
    requires requires(const Module& module) { module.buffers(); }
  explicit DataParallel(const Module& module, const DataParallelOptions& options = {})
      : DataParallel(listed(module.parameters()), listed(module.buffers()), options) {}

  /// In place of `loss.backward()`. Afterwards each gradient is its mean over the group, with what
  /// plain `backward` calls since the last one had accumulated. One that no member has stays
  /// undefined.
  void backward(const at::Tensor& loss) const;

 private:
  DataParallel(const Tensors& parameters, const Tensors& buffers,
               const DataParallelOptions& options);

  static Tensors listed(const auto& tensors) {
    Tensors list;
    for (const at::Tensor& tensor : tensors) list.push_back(tensor);
    return list;
  }

  std::shared_ptr<c10d::Reducer> reducer_;
};

}  // namespace dist_c10d
