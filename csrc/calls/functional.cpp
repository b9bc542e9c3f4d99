// The functional calls: each pairs a computation with its adjoint. Adjoints are functional calls
// themselves, so gradients of any order work.
#include "dist_c10d/functional.h"

#include <torch/csrc/autograd/custom_function.h>

#include "base/waiting.h"
#include "calls/out_of_place.h"
#include "dist_c10d/setup.h"

namespace dist_c10d::functional {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct Adjoint : torch::CustomClassHolder {
  explicit Adjoint(std::function<Tensor(const Tensor&)> apply) : apply(std::move(apply)) {}
  std::function<Tensor(const Tensor&)> apply;
};

struct Collective : torch::autograd::Function<Collective> {
  static Tensor forward(AutogradContext* context, const Tensor& /*x*/,
                        c10::function_ref<Tensor()> compute,
                        const c10::intrusive_ptr<Adjoint>& adjoint) {
    context->saved_data["adjoint"] = c10::IValue::make_capsule(adjoint);
    return compute();
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const auto capsule = context->saved_data["adjoint"].toCapsule();
    const auto& adjoint = static_cast<const Adjoint&>(*capsule);
    return {with_standard_exceptions([&] { return adjoint.apply(gradients[0]); }), Tensor(),
            Tensor()};
  }
};

template <class Backward>
Tensor differentiable(const Tensor& x, c10::function_ref<Tensor()> compute, Backward backward) {
  if (!x.defined() || !x.requires_grad() || !c10::GradMode::is_enabled()) return compute();
  return Collective::apply(x, compute, c10::make_intrusive<Adjoint>(std::move(backward)));
}

void check_differentiable(ReduceOp op) {
  if (op != ReduceOp::Sum && op != ReduceOp::Avg) {
    throw InvalidArgument("only sum and avg have a gradient, not ", to_string(op),
                          "; detach the input");
  }
}

Tensor sum_to(const Tensor& x, Rank dst, const ProcessGroup& group) {
  return differentiable(
      x, [&] { return out_of_place::sum_to(x, dst, group); },
      [=](const Tensor& gradient) { return broadcast(gradient, dst, group); });
}

}  // namespace

Tensor all_reduce(const Tensor& x, ReduceOp op, const ProcessGroup& group) {
  return differentiable(
      x, [&] { return out_of_place::all_reduce("all_reduce", x, op, group); },
      [=](const Tensor& gradient) {
        check_differentiable(op);
        return all_reduce(gradient, op, group);
      });
}

Tensor all_gather(const Tensor& x, int64_t dim, const ProcessGroup& group, const Sizes& sizes) {
  return differentiable(
      x, [&] { return out_of_place::all_gather("all_gather", x, dim, group, sizes); },
      [=](const Tensor& gradient) {
        return reduce_scatter(gradient, ReduceOp::Sum, dim, group, sizes);
      });
}

Tensor reduce_scatter(const Tensor& x, ReduceOp op, int64_t dim, const ProcessGroup& group,
                      const Sizes& sizes) {
  return differentiable(
      x, [&] { return out_of_place::reduce_scatter(x, op, dim, group, sizes); },
      [=](const Tensor& gradient) {
        check_differentiable(op);
        const Tensor share = op == ReduceOp::Avg ? gradient.div(group.size()) : gradient;
        return all_gather(share, dim, group, sizes);
      });
}

Tensor broadcast(const Tensor& x, Rank src, const ProcessGroup& group) {
  return differentiable(
      x, [&] { return out_of_place::broadcast(x, src, group); },
      [=](const Tensor& gradient) { return sum_to(gradient, src, group); });
}

Tensor all_to_all_single(const Tensor& x, const Sizes& output_splits, const Sizes& input_splits,
                         const ProcessGroup& group) {
  return differentiable(
      x, [&] { return out_of_place::all_to_all_single(x, output_splits, input_splits, group); },
      [group, sent = input_splits, received = output_splits](const Tensor& gradient) {
        return all_to_all_single(gradient, sent, received, group);
      });
}

Tensor shard_dim_all_to_all(const Tensor& x, int64_t gather_dim, int64_t shard_dim,
                            const ProcessGroup& group) {
  return differentiable(
      x, [&] { return out_of_place::shard_dim_all_to_all(x, gather_dim, shard_dim, group); },
      [group, from = shard_dim, to = gather_dim](const Tensor& gradient) {
        return shard_dim_all_to_all(gradient, from, to, group);
      });
}

Tensor copy_to_group(const Tensor& x, const ProcessGroup& group) {
  get_name_of_process_group(group);  // A wrong handle should show now, and not in backward.
  return differentiable(
      x, [&] { return x.clone(); },
      [=](const Tensor& gradient) { return reduce_from_group(gradient, group); });
}

Tensor reduce_from_group(const Tensor& x, const ProcessGroup& group) {
  return differentiable(
      x, [&] { return out_of_place::all_reduce("reduce_from_group", x, ReduceOp::Sum, group); },
      [=](const Tensor& gradient) { return copy_to_group(gradient, group); });
}

Tensor gather_from_group(const Tensor& x, int64_t dim, const ProcessGroup& group,
                         const Sizes& sizes) {
  return differentiable(
      x, [&] { return out_of_place::all_gather("gather_from_group", x, dim, group, sizes); },
      [=](const Tensor& gradient) {
        const Tensor shared = gradient.requires_grad() ? copy_to_group(gradient, group) : gradient;
        const Sizes parts =
            sizes.empty() ? Sizes(group.size(), gradient.size(dim) / group.size()) : sizes;
        return shared.split_with_sizes(parts, dim)[group.rank()];
      });
}

}  // namespace dist_c10d::functional
