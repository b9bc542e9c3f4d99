#include "calls/functional_call.h"

#include <algorithm>
#include <numeric>

#include "base/text.h"
#include "dist_c10d/embedding.h"

namespace dist_c10d {
namespace {

using c10::SymInt;

/// What depends on sizes that are known only at run time becomes an assertion in the graph.
/// Plain sizes are spared the call into libtorch.
bool holds(const c10::SymBool& condition) {
  return condition.is_heap_allocated() ? condition.expect_true(__FILE__, __LINE__)
                                       : condition.as_bool_unchecked();
}

int64_t checked_dim(c10::SymIntArrayRef shape, int64_t batch_dims, int64_t dim) {
  const int64_t dims = std::ssize(shape) - batch_dims;
  if (dim < -dims || dim >= dims)
    throw InvalidArgument("a tensor of shape ", shape.slice(batch_dims), " has no dimension ", dim);
  return batch_dims + (dim < 0 ? dim + dims : dim);
}

/// Returns their sum.
SymInt check_sizes(c10::SymIntArrayRef sizes, int members, const char* what) {
  if (std::ssize(sizes) != members)
    throw InvalidArgument(what, " has ", sizes.size(), " items, but needs ", members);
  constexpr int64_t kBeyondAnyMemory = int64_t{1} << 46;
  for (const SymInt& size : sizes) {
    if (!holds(size.sym_ge(0)) || size.maybe_as_int() > kBeyondAnyMemory)
      throw InvalidArgument(what, " ", sizes, " must not be negative, or beyond any memory");
  }
  return std::accumulate(sizes.begin(), sizes.end(), SymInt(0));
}

/// The reverse of `divide_among`: `extent` is this member's part, and becomes the whole.
Parts combine(SymInt& extent, c10::SymIntArrayRef sizes, Place place, const char* what) {
  if (sizes.empty()) return Parts(place.size, std::exchange(extent, extent * place.size));
  const SymInt own = std::exchange(extent, check_sizes(sizes, place.size, what));
  if (place.rank >= 0 && !holds(sizes[place.rank].sym_eq(own))) {
    throw InvalidArgument(what, " gives this rank ", sizes[place.rank], ", but its own part has ",
                          own);
  }
  return {sizes.begin(), sizes.end()};
}

std::list<FunctionalSpec>& functional_specs() {
  static auto* const specs = new std::list<FunctionalSpec>;  // Threads may make calls during exit.
  return *specs;
}

void read_cut(Cut& cut, Given a, Arg dim, Arg sizes) {
  if (a.has(dim)) cut.dim = a.get<int64_t>(dim);
  if (!a.has(sizes) || a.get<c10::IValue>(sizes).isNone()) return;
  for (const int64_t size : a.sizes(sizes)) cut.sizes.emplace_back(size);
}

at::Tensor make_call(const FunctionalSpec& spec, Given a) {
  FunctionalCall call{&spec};
  if (a.has(Arg::Op)) call.op = a.op();
  // A collective needs its root, but a message may lack either end.
  if (a.has(Arg::Src)) call.src = spec.job != nullptr ? a.src() : a.src_if_any();
  if (a.has(Arg::Dst)) call.dst = a.dst_if_any();
  if (spec.split != nullptr) read_cut(call.split, a, Arg::SplitDim, Arg::SplitSizes);
  if (spec.join != nullptr) read_cut(call.join, a, Arg::JoinDim, Arg::JoinSizes);
  return with_derivatives(call, a.input(), a.group());
}

/// A result of the right shape, from no peer.
at::Tensor stand_in(const FunctionalCall& functional, const at::Tensor& x,
                    const ProcessGroup& handle) {
  const Shapes shapes = functional.check(x, {handle.expected_rank(), handle.expected_size()});
  return x.sym_sizes() == c10::SymIntArrayRef(shapes.result) ? x.clone()
                                                             : x.new_zeros_symint(shapes.result);
}

}  // namespace

Parts divide_among(Place place, SymInt& extent, c10::SymIntArrayRef sizes, const char* what) {
  if (sizes.empty()) {
    if (!holds((extent % place.size).sym_eq(0)))
      throw InvalidArgument(extent, " does not divide among ", place.size, " ranks; give ", what);
    extent = extent / place.size;
    return Parts(place.size, extent);
  }
  if (!holds(check_sizes(sizes, place.size, what).sym_eq(extent)))
    throw InvalidArgument(what, " ", sizes, " must add up to ", extent);
  if (place.rank >= 0) extent = sizes[place.rank];
  return {sizes.begin(), sizes.end()};
}

const FunctionalSpec& declare(FunctionalSpec given) {
  const FunctionalSpec& spec = functional_specs().emplace_back(std::move(given));
  if (spec.parameters.empty()) return spec;
  CallSpec call{.name = spec.name,
                .parameters = spec.parameters,
                .result = "Tensor",
                .kind = CallKind::Functional,
                .is_collective = spec.job != nullptr,
                .is_cut = spec.split != nullptr || spec.join != nullptr};
  call.parameters.insert(call.parameters.begin(), reads("x"));
  declare(std::move(call), [&spec](Given a) { return make_call(spec, a); });
  return spec;
}

const FunctionalSpec& functional_named(std::string_view name) {
  const auto found = std::ranges::find(functional_specs(), name, &FunctionalSpec::name);
  if (found == functional_specs().end())
    throw InvalidArgument("there is no functional call ", quote(name));
  return *found;
}

void FunctionalCall::check_op() const {
  if (is_derivative && op != ReduceOp::Sum && op != ReduceOp::Avg) {
    throw InvalidArgument("only sum and avg have a derivative, not ", to_string(op),
                          "; detach the input");
  }
}

Shapes FunctionalCall::check(const at::Tensor& x, Place place) const {
  check_op();
  const c10::SymIntArrayRef input = x.sym_sizes();
  Shapes shapes;
  shapes.result.append(input.begin(), input.end());
  if (const char* what = spec->split) {
    shapes.split_dim = checked_dim(input, batch_dims, split.dim);
    shapes.sent = divide_among(place, shapes.result[shapes.split_dim], split.sizes, what);
  }
  if (const char* what = spec->join) {
    shapes.join_dim = checked_dim(input, batch_dims, join.dim);
    shapes.received = combine(shapes.result[shapes.join_dim], join.sizes, place, what);
  }
  return shapes;
}

void FunctionalCall::add_label(std::string_view words) {
  batching.append(batching.empty() ? "" : ", ").append(words);
}

FunctionalCall FunctionalCall::adjoint() const {
  FunctionalCall reverse = *this;
  reverse.spec = &functional_named(spec->adjoint);
  reverse.is_derivative = true;
  reverse.add_label(kGradientLabel);
  std::swap(reverse.split, reverse.join);
  std::swap(reverse.src, reverse.dst);
  if (op == ReduceOp::Avg && !reverse.spec->reduces) reverse.op = ReduceOp::Sum;
  return reverse;
}

at::Tensor out_of_place(const FunctionalCall& functional, const at::Tensor& x,
                        const ProcessGroup& group) {
  const FunctionalSpec& spec = *functional.spec;
  if (is_dry_run(group)) return stand_in(functional, x, group);
  if (spec.compute != nullptr) return spec.compute(functional, x, group);
  if (group.is_inert())
    throw InvalidArgument(spec.name, ": this process is no member of ", quote(group.name()));
  at::Tensor result;
  collective(spec.name, {.group = group}, [&](Call& call) {
    call.reads(x);
    if (spec.reduces) call.reduces_with(functional.op);
    const Shapes shapes = functional.check(x, {call.rank(), call.size()});
    result = new_tensor(c10::asIntArrayRefUnchecked(shapes.result), x.scalar_type(), x.device());
    return spec.job({call, functional, shapes, x, result});
  });
  return result;
}

void refuse(const FunctionalCall& call, const ProcessGroup& group, const Error& error) {
  if (call.spec->job == nullptr) throw_error(error.kind(), error.detail());
  embedding::refuse_collective(call.spec->name, group, error);
}

}  // namespace dist_c10d
