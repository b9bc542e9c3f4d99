// Functional calls on a bare name, in the graphs of torch.compile and torch.export. The op
// decomposes into torch's own `_c10d_functional` ops, so an AOTInductor package needs no code of
// ours. Its schema is in python/dist_c10d/_traceable.py, since the parser of schemas is part of
// TorchScript.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>
#include <torch/library.h>

#include <algorithm>
#include <numeric>

#include "calls/derivatives.h"
#include "frontend/frontend.h"
#include "ops/define.h"

namespace dist_c10d {
namespace {

using at::Tensor;
using c10::SymInt;
using enum FunctionalKind;

Tensor call_stock(const std::string& name, c10::Stack stack) {
  const std::string qualified = "_c10d_functional::" + name;
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(qualified.c_str(), "");
  // Later versions of torch add parameters.
  for (const c10::Argument& rest : c10::ArrayRef(op.schema().arguments()).slice(stack.size()))
    stack.push_back(rest.default_value().value_or(c10::IValue()));
  op.callBoxed(stack);
  return stack[0].toTensor();
}

SymInt longest(c10::SymIntArrayRef parts) {
  return std::accumulate(parts.begin() + 1, parts.end(), parts[0], std::mem_fn(&SymInt::max));
}

Tensor padded(const Tensor& rows, const SymInt& count) {
  c10::SymDimVector padding(rows.sym_sizes());
  padding[0] = count - padding[0];
  return at::cat({rows, rows.new_zeros_symint(padding)});
}

/// The stock ops cut only dimension 0, and most take only equal parts.
struct Lowering {
  const FunctionalCall& call;
  const Shapes& shapes;
  const std::string& group;
  Place place;

  template <class... Args>
  Tensor stock(const char* name, const Tensor& x, const Args&... args) const {
    return call_stock("wait_tensor", {call_stock(name, {x.contiguous(), args..., group})});
  }

  int64_t root() const { return call.src.value_or(call.dst.value_or(-1)).value; }

  Tensor all_reduce(const Tensor& x) const { return stock("all_reduce", x, to_string(call.op)); }

  // The tensor-parallel calls add a leading dimension. Otherwise the compiler would merge them with
  // an all_reduce or all_gather of the same tensor, and give both results one adjoint.
  Tensor gather_equal(const Tensor& rows) const {
    if (call.kind == AllGather) return stock("all_gather_into_tensor", rows, place.size);
    return stock("all_gather_into_tensor", rows.unsqueeze(0), place.size).flatten(0, 1);
  }

  Tensor gather(const Tensor& rows) const {
    if (call.join.sizes.empty()) return gather_equal(rows);
    const SymInt most = longest(shapes.received);
    const Tensor whole = gather_equal(padded(rows, most));
    Tensors parts;
    for (int member = 0; member < place.size; ++member)
      parts.push_back(whole.narrow_symint(0, most * member, shapes.received[member]));
    return at::cat(parts);
  }

  Tensor scatter(const Tensor& rows) const {
    const auto scatter_equal = [&](const Tensor& whole) {
      return stock("reduce_scatter_tensor", whole, to_string(call.op), place.size);
    };
    if (call.split.sizes.empty()) return scatter_equal(rows);
    Tensors parts = rows.split_with_sizes_symint(shapes.sent);
    for (Tensor& part : parts) part = padded(part, longest(shapes.sent));
    return scatter_equal(at::cat(parts)).narrow_symint(0, 0, shapes.sent[place.rank]);
  }

  Tensor exchange(const Tensor& rows, c10::SymIntArrayRef received,
                  c10::SymIntArrayRef sent) const {
    return stock("all_to_all_single", rows, received, sent);
  }

  Tensor operator()(const Tensor& x) const {
    const auto input_rows = [&] { return x.movedim(shapes.split_dim, 0); };
    const auto shards = [&] { return x.split_with_sizes_symint(shapes.sent, shapes.split_dim); };
    switch (call.kind) {
      case AllReduce: return all_reduce(x);
      case AllGather:
      case GatherFromGroup:
        return gather(x.movedim(shapes.join_dim, 0)).movedim(0, shapes.join_dim);
      case ReduceScatter: return scatter(input_rows()).movedim(0, shapes.split_dim);
      case Broadcast: return stock("broadcast", x, root());
      case SumToRoot:
        // A choice that the compiler cannot see through, so that every member keeps the call.
        return at::where(x.new_full({}, place.rank, at::kInt).eq(root()), all_reduce(x), 0);
      case AllToAll:
        return exchange(input_rows(), shapes.received, shapes.sent).movedim(0, shapes.join_dim);
      case ShardDimAllToAll: {
        const Parts ones(place.size, 1);
        return at::cat(exchange(at::stack(shards()), ones, ones).unbind(), shapes.join_dim);
      }
      case CopyToGroup: return x.clone();
      case ReduceFromGroup: return all_reduce(x.unsqueeze(0)).squeeze(0);
      case SliceForGroup: return shards()[place.rank].clone();
      default: throw InvalidArgument("torch has no op for ", call.traits().name);
    }
  }
};

/// Throws `WrongShard` if the call depends on a rank or a size that the live group does not have.
void check_place(const FunctionalCall& call, const ProcessGroup& recorded, const Group& live) {
  const bool needs_size = call.traits().split != nullptr || call.traits().join != nullptr;
  const bool needs_rank = !call.split.sizes.empty() || !call.join.sizes.empty() ||
                          call.kind == SumToRoot || call.kind == SliceForGroup;
  live.check_expected({recorded.name(), needs_rank ? recorded.expected_rank() : -1,
                       needs_size ? recorded.expected_size() : -1});
}

/// The `Mover` of graphs. `group` expects the rank and the size that the graph was made with.
Tensor lower(const FunctionalCall& call, const Tensor& x, const ProcessGroup& group) {
  const Place place{group.expected_rank(), group.expected_size()};
  // A graph that is being compiled makes no call, and may be for another member.
  const auto live = is_symbolic(x) ? nullptr : Frontend::current().resolve(group.name());
  const Shapes shapes = [&] {
    try {
      if (live) check_place(call, group, *live);
      return call.check(x, place);
    } catch (const Error& error) {
      if (live) refuse(call, group.name(), error);
      throw;
    }
  }();
  return Lowering{call, shapes, group.name(), place}(x).contiguous();
}

Tensor graph_call(const Tensor& x, std::string_view name, std::string_view group, int64_t rank,
                  int64_t size, std::string_view op, int64_t root, int64_t split_dim,
                  c10::SymIntArrayRef split_sizes, int64_t join_dim, c10::SymIntArrayRef join_sizes,
                  int64_t global_root) {
  const FunctionalCall call{.kind = functional_kind_named(name),
                            .op = parse_reduce_op(op),
                            .src = group_rank(root),
                            .split = {split_dim, Parts(split_sizes)},
                            .join = {join_dim, Parts(join_sizes)}};
  if (const auto live = Frontend::current().resolve(std::string(group));
      live && global_root >= 0 && !is_symbolic(x)) {
    try {
      live->check_member(root, global_root);
    } catch (const Error& error) {
      refuse(call, live->name(), error);
    }
  }
  return with_derivatives(lower, call, x, {std::string(group), rank, size});
}

TORCH_LIBRARY_IMPL(dist_c10d_traced, CompositeImplicitAutograd, library) {
  library.impl("call", graph_call);
}

}  // namespace
}  // namespace dist_c10d
