// Every call with a derivative is linear. So its gradient is its adjoint, and a tangent, like a
// batch, only adds a leading dimension to the same call. Each rule makes a functional call in turn,
// which is why they compose to any order.
#include <ATen/functorch/PlumbingHelper.h>
#include <ATen/functorch/TensorWrapper.h>
#include <ATen/ops/stack.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/library.h>
// Before functorch's headers, this one would make their names ambiguous.
#include <ATen/LegacyVmapTransforms.h>

#include "base/waiting.h"
#include "calls/autograd_nodes.h"
#include "calls/functional_call.h"

namespace dist_c10d {
namespace {

using at::Tensor;
using c10::DispatchKey;
using torch::autograd::variable_list;

/// A call that lacks only its input.
struct LinearMap : torch::CustomClassHolder {
  LinearMap(Mover move, FunctionalCall call, ProcessGroup group)
      : move(move), call(std::move(call)), group(std::move(group)) {}

  Tensor operator()(const Tensor& x) const { return with_derivatives(call, x, group, move); }

  /// The same for each item of a batch, whose `dims` dimensions come first.
  LinearMap batched(const char* what, int64_t level, int64_t dims = 1) const {
    LinearMap map = *this;
    map.call.batch_dims += dims;
    map.call.add_label(concat(what, " at level ", level));
    return map;
  }

  /// Returns `make()`, which is the call's input. The others wait for the call even if that fails.
  Tensor prepared(c10::function_ref<Tensor()> make) const {
    try {
      return make();
    } catch (const c10::Error& error) {
      refuse(call, group, InvalidArgument(message_of(error)));
    }
  }

  Mover move;
  FunctionalCall call;
  ProcessGroup group;
};

class Backward final : public torch::autograd::Node {
 public:
  Backward(LinearMap forward, const Tensor& x)
      : Node(torch::autograd::collect_next_edges(x)), forward_(std::move(forward)) {}

  std::string name() const override {
    return concat("dist_c10d::", forward_.call.spec->name, "_backward");
  }

 private:
  variable_list apply(variable_list&& gradients) override {
    const LinearMap adjoint(forward_.move, forward_.call.adjoint(), forward_.group);
    const Tensor input = adjoint.prepared([&] {
      const Tensor gradient =
          gradients[0].defined() ? std::move(gradients[0]) : input_metadata(0).zeros_like();
      return adjoint.call.op == forward_.call.op ? gradient : gradient.div(group_size());
    });
    return {with_standard_exceptions([&] { return adjoint(input); })};
  }

  /// A graph's handle knows it, and the graph may be compiled where the group has another.
  int group_size() const {
    const ProcessGroup& group = forward_.group;
    return group.expected_size() >= 0 ? group.expected_size() : group.size();
  }

  LinearMap forward_;
};

bool is_transformed(const Tensor& x) {
  constexpr c10::DispatchKeySet kWrappers(
      {DispatchKey::FuncTorchBatched, DispatchKey::FuncTorchGradWrapper, DispatchKey::Batched});
  return x.key_set().has_any(kWrappers) ||
         c10::impl::tls_is_dispatch_key_included(DispatchKey::FuncTorchDynamicLayerBackMode);
}

/// torch.func applies its transforms only to the dispatcher's ops: this one comes back to one of
/// the rules below for each of them.
Tensor dispatch(const LinearMap& map, const Tensor& x) {
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("_dist_c10d::linear", "");
  c10::Stack stack{x, c10::IValue::make_capsule(c10::make_intrusive<LinearMap>(map))};
  op.callBoxed(stack);
  return std::move(stack[0]).toTensor();
}

Tensor untransformed(const LinearMap& map, const Tensor& x) {
  return map.move(map.call, x, map.group);
}

Tensor below_autograd(const LinearMap& map, const Tensor& x) {
  const at::AutoDispatchBelowADInplaceOrView unseen_by_autograd;
  return is_transformed(x) ? dispatch(map, x) : untransformed(map, x);
}

Tensor under_autograd(const LinearMap& map, const Tensor& x);

/// The tangent travels with its value. In a call of its own, it would be paired with the next call
/// of a member that has none.
Tensor with_tangent(const LinearMap& map, const Tensor& x) {
  const auto* wrapper = at::functorch::maybeGetTensorWrapper(x);
  LinearMap pairs = map.batched("a tangent", wrapper ? wrapper->level().value_or(0) : 0);
  pairs.call.is_derivative = true;
  if (map.call.spec->job != nullptr) wait_for_collectives(map.group, x);
  const Tensor pair = pairs.prepared(
      [&] { return at::stack({x._fw_primal(0), x._fw_grad(0).to(x.scalar_type())}); });
  const Tensor both = under_autograd(pairs, pair);
  Tensor result = both[0].clone();
  result._set_fw_grad(both[1].clone(), /*level=*/0, /*is_inplace_op=*/false);
  return result;
}

Tensor under_autograd(const LinearMap& map, const Tensor& x) {
  if (torch::autograd::isFwGradDefined(x)) return with_tangent(map, x);
  Tensor result = below_autograd(map, x);
  if (torch::autograd::compute_requires_grad(x))
    torch::autograd::set_history(result, make_node<Backward>(map, x));
  return result;
}

Tensor under_vmap(const LinearMap& map, const Tensor& x) {
  const auto layer = at::functorch::maybeCurrentDynamicLayer();
  if (!layer) refuse(map.call, map.group, InvalidArgument("a tensor has escaped from its vmap"));
  const int64_t level = layer->layerId();
  const c10::impl::ExcludeDispatchKeyGuard below_vmap(DispatchKey::FuncTorchBatched);
  const auto [batch, dim] = at::functorch::unwrapTensorAtLevel(x, level);
  if (!dim) return dispatch(map, x);
  const Tensor results = dispatch(map.batched("a vmap", level), batch.movedim(*dim, 0));
  return at::functorch::makeBatched(results, std::optional<int64_t>(0), level);
}

/// The older vmap, behind `torch.autograd.grad(is_grads_batched=True)`.
Tensor under_legacy_vmap(const LinearMap& map, const Tensor& x) {
  const at::VmapPhysicalView batch = at::MultiBatchVmapTransform::logicalToPhysical(x);
  const Tensor results = map.batched("a batch", 0, batch.numBatchDims())(batch.tensor());
  return batch.getPhysicalToLogicalMap().apply(results);
}

template <Tensor (*Rule)(const LinearMap&, const Tensor&)>
void boxed(const c10::OperatorHandle& /*op*/, c10::Stack* stack) {
  const auto map = stack->back().toCapsule();
  stack->pop_back();
  stack->back() = Rule(static_cast<const LinearMap&>(*map), stack->back().toTensor());
}

template <Tensor (*Rule)(const LinearMap&, const Tensor&)>
void add_rule(torch::Library& library, DispatchKey key) {
  library.impl("linear",
               torch::dispatch(key, torch::CppFunction::makeFromBoxedFunction<boxed<Rule>>()));
}

TORCH_LIBRARY_FRAGMENT(_dist_c10d, library) {
  // The parser of schemas is part of TorchScript.
  library.def(c10::FunctionSchema(
      "linear", "", {c10::Argument("x"), c10::Argument("map", c10::CapsuleType::get())},
      {c10::Argument("")}));
  add_rule<under_vmap>(library, DispatchKey::FuncTorchBatched);
  add_rule<under_legacy_vmap>(library, DispatchKey::Batched);
  add_rule<under_autograd>(library, DispatchKey::Autograd);
  add_rule<untransformed>(library, DispatchKey::CompositeExplicitAutograd);
}

}  // namespace

Tensor with_derivatives(const FunctionalCall& call, const Tensor& x, const ProcessGroup& group,
                        Mover move) {
  if (is_transformed(x)) [[unlikely]]
    return dispatch({move, call, group}, x);
  const bool has_derivative = has_met_autograd(x) && (torch::autograd::compute_requires_grad(x) ||
                                                      torch::autograd::isFwGradDefined(x));
  return has_derivative ? under_autograd({move, call, group}, x) : move(call, x, group);
}

}  // namespace dist_c10d
