// Data-parallel training that averages gradients while the backward pass still runs.
#pragma once

#include <functional>
#include <memory>

#include "dist_c10d/process_group.h"

namespace dist_c10d {

struct DataParallelOptions {
  ProcessGroup group;
  /// Gradients travel together up to about this size.
  int64_t bucket_bytes = int64_t{25} << 20;
  /// Walks each pass's graph, so that the parameters which it leaves out hold up no others.
  bool find_unused_parameters = true;
};

/// Every member makes one for the same parameters, and calls `backward` as often as the others.
class DIST_C10D_API DataParallel {
 public:
  /// Gives every member the first one's values. Gradients must be dense.
  explicit DataParallel(const Tensors& parameters, const DataParallelOptions& options = {});

  /// For a `torch::nn::Module` or a `torch::jit::Module`, whose parameters are looked up for each
  /// pass. One of the first kind that no `shared_ptr` owns must outlive this. Its buffers are
  /// broadcast too, once.
  template <class Module>
    requires requires(const Module& module) { module.buffers(); }
  explicit DataParallel(const Module& module, const DataParallelOptions& options = {})
      : DataParallel([held = hold(module)] { return listed(held->parameters()); },
                     listed(module.buffers()), options) {}

  /// In place of `loss.backward()`. Afterwards each gradient is its mean over the group, with what
  /// plain `backward` calls since the last one had accumulated. One that no member has stays
  /// undefined. Throws `Mismatch` if the members' models have come to differ.
  void backward(const at::Tensor& loss) const;

 private:
  class Averager;

  DataParallel(std::function<Tensors()> parameters, const Tensors& buffers,
               const DataParallelOptions& options);

  template <class Module>
  static std::shared_ptr<const Module> hold(const Module& module) {
    if constexpr (requires { module.weak_from_this(); }) {
      return {module.weak_from_this().lock(), &module};
    } else {
      return std::make_shared<Module>(module);  // Copies of it share their parameters.
    }
  }

  static Tensors listed(const auto& tensors) {
    Tensors list;
    for (const at::Tensor& tensor : tensors) list.push_back(tensor);
    return list;
  }

  std::shared_ptr<Averager> averager_;
};

}  // namespace dist_c10d
