#include "calls/out_of_place.h"

#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>

#include <algorithm>

#include "calls/call.h"
#include "calls/new_tensor.h"
#include "dist_c10d/messages.h"
#include "frontend/frontend.h"

namespace dist_c10d {
namespace {

using at::Tensor;
using enum FunctionalKind;

Tensor allocate(c10::SymIntArrayRef shape, const Tensor& like) {
  const at::IntArrayRef sizes = c10::asIntArrayRefUnchecked(shape);
  if (like.is_cpu()) return new_cpu_tensor(sizes, like.scalar_type());
  return at::empty(sizes, like.options());
}

bool are_equal(const Parts& parts) {
  return std::ranges::count(parts, parts[0]) == std::ssize(parts);
}

/// A view of `x` whose rows are its equal parts along `dim`. It takes one copy to stage, or none.
Tensor by_member(const Tensor& x, int64_t dim, int members) {
  at::DimVector sizes(x.sizes());
  at::DimVector strides(x.strides());
  sizes[dim] /= members;
  strides.insert(strides.begin(), sizes[dim] * x.stride(dim));
  sizes.insert(sizes.begin(), members);
  return x.as_strided(sizes, strides);
}

/// The jobs that fill `result`, for a call that has passed its checks.
struct Jobs {
  Call& call;
  const std::string& batching;
  const Shapes& shapes;
  const Tensor& x;
  const Tensor& result;

  template <class Job, class... Args>
  Work run(Job /*job*/, const Args&... args) const {
    const auto job = [](Stage& stage, std::string_view batching, const Args&... args) {
      stage.label(batching);
      Job()(stage, args...);
    };
    return call.run(job, std::string_view(batching), args...);
  }

  Tensors inputs() const { return x.split_with_sizes_symint(shapes.sent, shapes.split_dim); }
  Tensors outputs() const {
    return result.split_with_sizes_symint(shapes.received, shapes.join_dim);
  }
  Tensor input_rows() const { return by_member(x, shapes.split_dim, call.size()); }
  Tensor output_rows() const { return by_member(result, shapes.join_dim, call.size()); }

  Work all_reduce() const {
    const auto job = [](Stage& stage, const Tensor& result, const Tensor& x) {
      stage.agree_on(x);
      stage.all_reduce(stage.write(result), stage.read(x));
    };
    return run(job, result, x);
  }

  Work all_gather() const {
    const auto job = [](Stage& stage, const Tensor& result, const Tensor& first,
                        const auto& outputs, const Tensor& x) {
      stage.agree_on(result);
      stage.agree_on(first);
      stage.all_gather(stage.write(outputs), stage.read(x));
    };
    if (are_equal(shapes.received)) return run(job, result, x, output_rows(), x);
    const Tensors parts = outputs();
    return run(job, result, parts[0], parts, x);
  }

  Work reduce_scatter() const {
    const auto job = [](Stage& stage, const Tensor& result, const Tensor& first, const auto& inputs,
                        const Tensor& x) {
      stage.agree_on(x);
      stage.agree_on(first);
      stage.reduce_scatter(stage.write(result), stage.read(inputs));
    };
    if (are_equal(shapes.sent)) return run(job, result, result, input_rows(), x);
    const Tensors parts = inputs();
    return run(job, result, parts[0], parts, x);
  }

  Work broadcast(int root) const {
    const auto job = [](Stage& stage, const Tensor& result, const Tensor& x, int root) {
      stage.agree_on(result);
      const Block block = stage.write(result);
      if (stage.rank() == root) stage.copy(block, stage.read(x));
      stage.broadcast(block, root);
    };
    return run(job, result, x, root);
  }

  Work sum_to(int root) const {
    if (call.rank() != root) result.zero_();
    const auto job = [](Stage& stage, const Tensor& result, const Tensor& x, int root) {
      stage.agree_on(x);
      if (stage.rank() != root) return stage.reduce(stage.read(x), root);
      const Block block = stage.write(result);
      stage.copy(block, stage.read(x));
      stage.reduce(block, root);
    };
    return run(job, result, x, root);
  }

  /// Views of the parts would take most of a small call's time.
  Work all_to_all_of_rows() const {
    const auto job = [](Stage& stage, const Tensor& result, const Tensor& x,
                        at::IntArrayRef received, at::IntArrayRef sent) {
      const at::IntArrayRef row = x.sizes().slice(1);
      const size_t row_bytes = c10::multiply_integers(row) * x.itemsize();
      stage.agree_on(row, x.scalar_type());
      stage.all_to_all(Stage::split(stage.write(result), received, row_bytes),
                       Stage::split(stage.read(x), sent, row_bytes));
    };
    return run(job, result, x, c10::asIntArrayRefUnchecked(shapes.received),
               c10::asIntArrayRefUnchecked(shapes.sent));
  }

  Work all_to_all() const {
    if (shapes.split_dim == 0) return all_to_all_of_rows();
    const auto job = [](Stage& stage, const Tensors& outputs, const Tensors& inputs, int64_t dim) {
      at::DimVector row(inputs[0].sizes());
      row.erase(row.begin() + dim);
      stage.agree_on(row, inputs[0].scalar_type());
      stage.all_to_all(stage.write(outputs), stage.read(inputs));
    };
    return run(job, outputs(), inputs(), shapes.split_dim);
  }

  Work shard_dim_all_to_all() const {
    const auto job = [](Stage& stage, const Tensor& result, const Tensor& outputs,
                        const Tensor& inputs) {
      stage.agree_on(result);
      stage.agree_on(inputs.sizes().slice(1), inputs.scalar_type());
      stage.all_to_all(stage.write(outputs), stage.read(inputs));
    };
    return run(job, result, output_rows(), input_rows());
  }
};

Tensor compute_locally(const FunctionalCall& functional, const Tensor& x,
                       const ProcessGroup& handle) {
  // Also for a mere copy: a wrong handle should show now, and not in backward.
  const auto group = Frontend::current().get(handle);
  group->wait_for_collectives(x.device());
  if (functional.kind == CopyToGroup) return x.clone();
  const Shapes shapes = functional.check(x, {group->rank(), group->size()});
  return x.split_with_sizes_symint(shapes.sent, shapes.split_dim)[group->rank()].clone();
}

Tensor pass_on(const FunctionalCall& functional, const Tensor& x, const ProcessGroup& handle) {
  const auto group = Frontend::current().get(handle);
  const auto is_self = [&](const std::optional<Rank>& peer) {
    return peer &&
           peer->value == (peer->is_global ? group->global_rank(group->rank()) : group->rank());
  };
  const auto& [dst, src] = std::tie(functional.dst, functional.src);
  if (is_self(dst) && is_self(src)) return x.clone();  // A ring of one.
  const c10::AutoGradMode gradient_is_taken_care_of(false);
  Tensor result = allocate(x.sym_sizes(), x);
  const bool is_gradient = functional.batching.find(kGradientLabel) != std::string::npos;
  const MessageOptions options{handle,
                               is_gradient && group->has_own_backend(x.device()) ? INT32_MAX : 0};
  if (dst && src) {
    send_recv(x, *dst, result, *src, options);
  } else if (src) {
    recv(result, src, options);
  } else {
    result.zero_();
    if (dst) send(x, *dst, options);
  }
  return result;
}

/// A result of the right shape, from no peer.
Tensor stand_in(const FunctionalCall& functional, const Tensor& x, const ProcessGroup& handle) {
  const Shapes shapes = functional.check(x, {handle.expected_rank(), handle.expected_size()});
  return x.sym_sizes() == c10::SymIntArrayRef(shapes.result) ? x.clone()
                                                             : x.new_zeros_symint(shapes.result);
}

}  // namespace

Tensor out_of_place(const FunctionalCall& functional, const Tensor& x, const ProcessGroup& group) {
  const FunctionalTraits& traits = functional.traits();
  if (is_rehearsed(group)) return stand_in(functional, x, group);
  if (functional.kind == SendRecv) return pass_on(functional, x, group);
  if (!traits.is_collective) return compute_locally(functional, x, group);
  if (group.is_inert())
    throw InvalidArgument(traits.name, ": this process is no member of ", quote(group.name()));
  Tensor result;
  collective(traits.name, {.group = group}, [&](Call& call) {
    call.reads(x);
    if (traits.reduces) call.reduces_with(functional.op);
    const Shapes shapes = functional.check(x, {call.rank(), call.size()});
    result = allocate(shapes.result, x);
    const Jobs jobs{call, functional.batching, shapes, x, result};
    switch (functional.kind) {
      case AllGather:
      case GatherFromGroup: return jobs.all_gather();
      case ReduceScatter: return jobs.reduce_scatter();
      case Broadcast: return jobs.broadcast(call.root(functional.src.value_or(-1)));
      case SumToRoot: return jobs.sum_to(call.root(functional.dst.value_or(-1)));
      case AllToAll:
      case Exchange: return jobs.all_to_all();
      case ShardDimAllToAll: return jobs.shard_dim_all_to_all();
      default: return jobs.all_reduce();
    }
  });
  return result;
}

}  // namespace dist_c10d
