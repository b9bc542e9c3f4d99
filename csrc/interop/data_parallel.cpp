#include "dist_c10d/data_parallel.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include <unordered_set>

#include "base/hash.h"
#include "base/text.h"
#include "calls/autograd_nodes.h"
#include "calls/call.h"
#include "dist_c10d/embedding.h"
#include "dist_c10d/training.h"
#include "interop/gradient_buckets.h"

namespace dist_c10d {
using TensorSet = std::unordered_set<const c10::TensorImpl*>;

/// The parameters that require grad now.
struct TrainedParameters {
  explicit TrainedParameters(const Tensors& all) {
    TensorSet seen;  // Tied weights are listed once for each use.
    for (const at::Tensor& parameter : all) {
      const bool is_trained =
          parameter.requires_grad() && seen.insert(parameter.unsafeGetTensorImpl()).second;
      layout = mix(layout, is_trained);
      if (!is_trained) continue;
      parameters.push_back(parameter);
      layout = mix(mix(layout, digest(parameter.sizes())),
                   static_cast<uint64_t>(parameter.scalar_type()) << 1 | parameter.is_cpu());
      storage = mix(mix(storage, reinterpret_cast<uintptr_t>(parameter.unsafeGetTensorImpl())),
                    reinterpret_cast<uintptr_t>(parameter.const_data_ptr()));
    }
  }

  uint64_t digest_of_values() const {
    uint64_t all = 0;
    for (const at::Tensor& parameter : parameters) {
      const at::Tensor dense = parameter.detach().cpu().contiguous();
      all = mix(all, digest(std::span(static_cast<const uint8_t*>(dense.const_data_ptr()),
                                      dense.nbytes())));
    }
    return all;
  }

  Tensors parameters;
  /// Which they are, with their shapes and dtypes.
  uint64_t layout = 0;
  /// It changes when one is loaded, converted or replaced.
  uint64_t storage = 0;
};

class DataParallel::Averager {
 public:
  Averager(std::function<Tensors()> parameters, DataParallelOptions options)
      : parameters_(std::move(parameters)), options_(std::move(options)), last_(parameters_()) {
    if (last_.parameters.empty()) throw InvalidArgument("no parameter requires grad");
  }

  void backward(const at::Tensor& loss) {
    const TrainedParameters trained(parameters_());
    follow(trained);
    buckets_->begin_pass();
    bool has_trained_another_model = false;
    try {
      if (options_.find_unused_parameters) {
        TensorSet leaves;
        for (const at::Tensor& leaf : leaves_of(loss)) leaves.insert(leaf.unsafeGetTensorImpl());
        for (size_t i = 0; i < trained.parameters.size(); ++i) {
          if (!leaves.contains(trained.parameters[i].unsafeGetTensorImpl())) buckets_->on_ready(i);
        }
      }
      const bool reaches_the_model = loss.requires_grad() && run_pass(loss);
      has_trained_another_model = !buckets_->finish_pass(reaches_the_model) && loss.requires_grad();
    } catch (...) {
      // The others are waiting for the next bucket.
      embedding::keep_place("DataParallel::backward", options_.group, [] { throw; });
    }
    if (has_trained_another_model) {
      throw InvalidArgument(
          "no member's loss reaches a parameter of this DataParallel's model; after "
          "assigning another model to its variable, make a new one");
    }
  }

 private:
  /// Throws `Mismatch` unless the members' first numbers are the same.
  void check_same(const at::Tensor& gathered, const char* what) const {
    const auto numbers = gathered.accessor<int64_t, 2>();
    const std::vector<int> ranks = options_.group.ranks();
    std::vector<int> different;
    for (size_t member = 0; member < ranks.size(); ++member) {
      if (numbers[member][0] != numbers[0][0]) different.push_back(ranks[member]);
    }
    if (different.empty()) return;
    throw Mismatch("DataParallel on ", quote(options_.group.name()), ": the parameters of ",
                   name_ranks(different), " differ from those of rank ", ranks[0], " in ", what);
  }

  void follow(const TrainedParameters& trained) {
    const bool has_changed = trained.layout != last_.layout || trained.storage != last_.storage;
    const at::Tensor reports = gather_pairs(static_cast<int64_t>(trained.layout), has_changed,
                                            options_.group, "DataParallel");
    check_same(reports, "their shapes, their dtypes, or which of them require grad");
    if (reports.select(1, 1).any().item<bool>()) {
      const auto values = static_cast<int64_t>(trained.digest_of_values());
      check_same(gather_pairs(values, 0, options_.group, "DataParallel"),
                 "their values; load the same checkpoint on each, or call broadcast_parameters");
    }
    if (has_changed || !buckets_)
      buckets_.emplace(trained.parameters, options_.bucket_bytes, options_.group);
    last_ = trained;
  }

  /// Returns whether it reaches any parameter.
  bool run_pass(const at::Tensor& loss) {
    std::atomic<bool> reaches_any = false;
    std::vector<std::pair<NodePointer, uintptr_t>> hooks;
    const auto remove_hooks = c10::make_scope_exit([&] {
      for (const auto& [node, key] : hooks) node->del_post_hook(key);
    });
    for (const at::Tensor& parameter : buckets_->parameters()) {
      const NodePointer node = torch::autograd::impl::grad_accumulator(parameter);
      const auto hook = [&, i = hooks.size()](const Tensors& outputs, const Tensors& /*inputs*/) {
        reaches_any = true;
        buckets_->on_ready(i);
        return outputs;
      };
      hooks.emplace_back(node, node->add_post_hook(
                                   std::make_unique<torch::autograd::utils::LambdaPostHook>(hook)));
    }
    loss.backward();
    return reaches_any;
  }

  const std::function<Tensors()> parameters_;
  const DataParallelOptions options_;
  TrainedParameters last_;
  std::optional<GradientBuckets> buckets_;
};

DataParallel::DataParallel(const Tensors& parameters, const DataParallelOptions& options)
    : DataParallel([parameters] { return parameters; }, {}, options) {}

DataParallel::DataParallel(std::function<Tensors()> parameters, const Tensors& buffers,
                           const DataParallelOptions& options) {
  if (options.bucket_bytes < 1) throw InvalidArgument("bucket_bytes must be positive");
  for (const Tensors& state : {parameters(), buffers}) {
    // One at a time, since tied tensors may not share a call.
    for (const at::Tensor& tensor : state)
      broadcast_parameters({tensor}, group_rank(0), {options.group});
  }
  averager_ = std::make_shared<Averager>(std::move(parameters), options);
}

void DataParallel::backward(const at::Tensor& loss) const { averager_->backward(loss); }

}  // namespace dist_c10d
