#include "calls/out_of_place.h"

#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>

#include <algorithm>

#include "calls/call.h"

namespace dist_c10d::out_of_place {
namespace {

using at::Tensor;
using Parts = c10::SmallVector<int64_t, 8>;

/// `body` sets the result, and runs the call.
Tensor produce(const char* name, const Tensor& x, const ProcessGroup& group,
               c10::function_ref<Work(Call&, Tensor&)> body) {
  if (group.is_inert())
    throw InvalidArgument(name, ": this process is no member of ", quote(group.name()));
  Tensor result;
  collective(name, {.group = group}, [&](Call& call) {
    call.reads(x);
    return body(call, result);
  });
  return result;
}

int64_t checked_dim(const Tensor& x, int64_t dim) {
  if (dim < -x.dim() || dim >= x.dim())
    throw InvalidArgument("a tensor of shape ", x.sizes(), " has no dimension ", dim);
  return dim < 0 ? dim + x.dim() : dim;
}

Tensor empty_with(const Tensor& x, int64_t dim, int64_t extent) {
  Parts sizes(x.sizes());
  sizes[dim] = extent;
  return at::empty(sizes, x.options());
}

/// The extents that the members contribute: those given, or else each as large as this one's.
Parts incoming_parts(const Call& call, const Sizes& given, int64_t own, const char* what) {
  if (given.empty()) return Parts(call.size(), own);
  constexpr int64_t kBeyondAnyMemory = int64_t{1} << 46;
  int64_t total = 0;
  for (const int64_t part : given) total += std::clamp<int64_t>(part, 0, kBeyondAnyMemory);
  Parts parts = call.parts_of(total, given, what);
  if (parts[call.rank()] != own) {
    throw InvalidArgument(what, " gives this rank ", parts[call.rank()], ", but its own part has ",
                          own);
  }
  return parts;
}

bool are_equal(const Parts& parts) {
  return std::ranges::count(parts, parts[0]) == std::ssize(parts);
}

/// A view of `x` whose rows are its equal parts along `dim`. It takes one copy to stage, or none.
Tensor by_member(const Tensor& x, int64_t dim, int members) {
  Parts sizes(x.sizes());
  Parts strides(x.strides());
  sizes[dim] /= members;
  strides.insert(strides.begin(), sizes[dim] * x.stride(dim));
  sizes.insert(sizes.begin(), members);
  return x.as_strided(sizes, strides);
}

}  // namespace

Tensor all_reduce(const char* name, const Tensor& x, ReduceOp op, const ProcessGroup& group) {
  return produce(name, x, group, [&](Call& call, Tensor& result) {
    call.reduces_with(op);
    result = at::empty(x.sizes(), x.options());
    const auto job = [](Stage& stage, const Tensor& result, const Tensor& x) {
      stage.agree_on(x);
      stage.all_reduce(stage.write(result), stage.read(x));
    };
    return call.run(job, result, x);
  });
}

Tensor all_gather(const char* name, const Tensor& x, int64_t dim, const ProcessGroup& group,
                  const Sizes& sizes) {
  return produce(name, x, group, [&](Call& call, Tensor& result) {
    dim = checked_dim(x, dim);
    const Parts parts = incoming_parts(call, sizes, x.size(dim), "sizes");
    result = empty_with(x, dim, c10::sum_integers(parts));
    if (are_equal(parts)) {
      const auto job = [](Stage& stage, const Tensor& result, const Tensor& rows, const Tensor& x) {
        stage.agree_on(result);
        stage.agree_on(x);
        stage.all_gather(stage.write(rows), stage.read(x));
      };
      return call.run(job, result, by_member(result, dim, call.size()), x);
    }
    const auto job = [](Stage& stage, const Tensor& result, const Tensors& outputs,
                        const Tensor& x) {
      stage.agree_on(result);
      stage.agree_on(outputs[0]);
      stage.all_gather(stage.write(outputs), stage.read(x));
    };
    return call.run(job, result, result.split_with_sizes(parts, dim), x);
  });
}

Tensor reduce_scatter(const Tensor& x, ReduceOp op, int64_t dim, const ProcessGroup& group,
                      const Sizes& sizes) {
  return produce("reduce_scatter", x, group, [&](Call& call, Tensor& result) {
    call.reduces_with(op);
    dim = checked_dim(x, dim);
    const Parts parts = call.parts_of(x.size(dim), sizes, "sizes");
    result = empty_with(x, dim, parts[call.rank()]);
    if (are_equal(parts)) {
      const auto job = [](Stage& stage, const Tensor& result, const Tensor& rows, const Tensor& x) {
        stage.agree_on(x);
        stage.agree_on(result);
        stage.reduce_scatter(stage.write(result), stage.read(rows));
      };
      return call.run(job, result, by_member(x, dim, call.size()), x);
    }
    const auto job = [](Stage& stage, const Tensor& result, const Tensors& inputs,
                        const Tensor& x) {
      stage.agree_on(x);
      stage.agree_on(inputs[0]);
      stage.reduce_scatter(stage.write(result), stage.read(inputs));
    };
    return call.run(job, result, x.split_with_sizes(parts, dim), x);
  });
}

Tensor broadcast(const Tensor& x, Rank src, const ProcessGroup& group) {
  return produce("broadcast", x, group, [&](Call& call, Tensor& result) {
    const int root = call.root(src);
    result = at::empty(x.sizes(), x.options());
    if (call.rank() == root) result.copy_(x);
    const auto job = [](Stage& stage, const Tensor& result, int root) {
      stage.agree_on(result);
      stage.broadcast(stage.update(result), root);
    };
    return call.run(job, result, root);
  });
}

Tensor sum_to(const Tensor& x, Rank dst, const ProcessGroup& group) {
  return produce("reduce", x, group, [&](Call& call, Tensor& result) {
    call.reduces_with(ReduceOp::Sum);
    const int root = call.root(dst);
    result = at::empty(x.sizes(), x.options());
    call.rank() == root ? result.copy_(x) : result.zero_();
    const auto job = [](Stage& stage, const Tensor& result, const Tensor& x, int root) {
      stage.reduce(stage.rank() == root ? stage.update(result) : stage.read(x), root);
    };
    return call.run(job, result, x, root);
  });
}

Tensor all_to_all_single(const Tensor& x, const Sizes& output_splits, const Sizes& input_splits,
                         const ProcessGroup& group) {
  return produce("all_to_all_single", x, group, [&](Call& call, Tensor& result) {
    const Parts sent = call.parts_of(x.size(checked_dim(x, 0)), input_splits, "input_split_sizes");
    const Parts received =
        incoming_parts(call, output_splits, sent[call.rank()], "output_split_sizes");
    result = empty_with(x, 0, c10::sum_integers(received));
    const auto job = [](Stage& stage, const Tensors& outputs, const Tensors& inputs) {
      stage.agree_on(inputs[0].sizes().slice(1), inputs[0].scalar_type());
      stage.all_to_all(stage.write(outputs), stage.read(inputs));
    };
    return call.run(job, result.split_with_sizes(received), x.split_with_sizes(sent));
  });
}

Tensor shard_dim_all_to_all(const Tensor& x, int64_t gather_dim, int64_t shard_dim,
                            const ProcessGroup& group) {
  return produce("shard_dim_all_to_all", x, group, [&](Call& call, Tensor& result) {
    gather_dim = checked_dim(x, gather_dim);
    shard_dim = checked_dim(x, shard_dim);
    call.parts_of(x.size(shard_dim), {}, "a tensor padded to fit");
    const Tensor inputs = by_member(x, shard_dim, call.size());
    result = empty_with(inputs[0], gather_dim, inputs.size(1 + gather_dim) * call.size());
    const auto job = [](Stage& stage, const Tensor& result, const Tensor& outputs,
                        const Tensor& inputs) {
      stage.agree_on(result);
      stage.agree_on(inputs.sizes().slice(1), inputs.scalar_type());
      stage.all_to_all(stage.write(outputs), stage.read(inputs));
    };
    return call.run(job, result, by_member(result, gather_dim, call.size()), inputs);
  });
}

}  // namespace dist_c10d::out_of_place
