#include "ops/expected_inputs.h"

#include <algorithm>

#include "ops/graph_op.h"

namespace dist_c10d {
namespace {

using Formula = ExpectedInputs::Formula;
/// By symbol.
using Values = std::vector<std::optional<int64_t>>;

/// The formula's value. If `actual` is the first to show a symbol's value, that is noted first.
std::optional<int64_t> solve(const Formula& formula, int64_t actual, Values& values) {
  int64_t known = 0;
  const Formula::Term* unknown = nullptr;
  for (const Formula::Term& term : formula.terms) {
    int64_t product = term.factor;
    for (const int symbol : term.symbols) {
      if (!values[symbol] && (unknown != nullptr || term.symbols.size() > 1)) return std::nullopt;
      if (!values[symbol]) unknown = &term;
      product *= values[symbol].value_or(0);
    }
    known += product;
  }
  if (unknown == nullptr) return known;
  const int64_t value = (actual - known) / unknown->factor;
  values[unknown->symbols[0]] = value;
  return known + value * unknown->factor;
}

template <class... Parts>
[[noreturn]] [[gnu::cold]] void refuse_input(const ExpectedInputs::Input& expected,
                                             const Parts&... parts) {
  throw InvalidArgument("the package's input ", expected.name, " ", parts...);
}

void check_kind(const ExpectedInputs::Input& expected, const at::Tensor& input) {
  if (!input.defined() || input.layout() != at::kStrided || input.is_nested())
    refuse_input(expected, "must be a dense tensor");
  if (input.scalar_type() != expected.dtype)
    refuse_input(expected, "must be ", expected.dtype, ", not ", input.scalar_type());
  if (input.device().type() != expected.device)
    refuse_input(expected, "must be on ", expected.device, ", not on ", input.device());
  if (input.dim() != std::ssize(expected.dimensions)) {
    refuse_input(expected, "must have ", expected.dimensions.size(),
                 " dimensions, but has the shape ", input.sizes());
  }
}

/// Returns whether every size could be worked out.
bool check_sizes(const ExpectedInputs::Input& expected, at::IntArrayRef sizes, Values& values) {
  bool is_solved = true;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    const auto& [formula, stride, least, most] = expected.dimensions[dim];
    const auto refuse = [&](const auto&... wanted) {
      refuse_input(expected, "has the shape ", sizes, ", but dimension ", dim, " must be ",
                   wanted...);
    };
    if (sizes[dim] < least) refuse("at least ", least);
    if (sizes[dim] > most) refuse("at most ", most);
    const auto size = formula ? solve(*formula, sizes[dim], values) : sizes[dim];
    if (size && *size != sizes[dim]) refuse(*size);
    is_solved &= size.has_value();
  }
  return is_solved;
}

/// Nothing if the input lies as it should.
std::optional<at::DimVector> other_strides(const ExpectedInputs::Input& expected,
                                           const at::Tensor& input, Values& values) {
  if (input.numel() == 0) return std::nullopt;
  at::DimVector strides(input.strides());
  bool differs = input.is_conj() || input.is_neg();
  // One that is not given is taken to be that of a contiguous tensor, while those after it are.
  std::optional<int64_t> contiguous = 1;
  for (int64_t dim = input.dim() - 1; dim >= 0; --dim) {
    const auto& formula = expected.dimensions[dim].stride;
    const auto stride = formula ? solve(*formula, strides[dim], values) : contiguous;
    if (input.size(dim) == 1) continue;
    contiguous =
        stride && stride == contiguous ? std::optional(*stride * input.size(dim)) : std::nullopt;
    if (stride) differs |= std::exchange(strides[dim], *stride) != *stride;
  }
  return differs ? std::optional(std::move(strides)) : std::nullopt;
}

bool is_fake(const at::Tensor& x) { return x.key_set().has(c10::DispatchKey::Python); }

/// `dist_c10d_graph::check_inputs`, with which a package begins so that torch's loaders check too.
void check_inputs(at::TensorList inputs, std::string_view description) {
  // Our own has checked, and a compiler's fake tensors need no check.
  if (PackageRun::current != nullptr || std::ranges::any_of(inputs, is_fake)) return;
  thread_local std::map<std::string, ExpectedInputs, std::less<>> parsed;
  auto found = parsed.find(description);
  if (found == parsed.end())
    found = parsed.emplace(description, ExpectedInputs::from_json(description)).first;
  for (const auto& misplaced : found->second.check(inputs))
    found->second.refuse(misplaced, inputs[misplaced.index]);
}

TORCH_LIBRARY_FRAGMENT(dist_c10d_graph, library) {
  define_op<check_inputs>(library, "check_inputs", {"inputs", "description"});
  library.impl("check_inputs", torch::dispatch(c10::DispatchKey::Meta, check_inputs));
  // They would hide from the op that an input is a conjugate or a negative view.
  for (const auto key :
       {c10::DispatchKey::Conjugate, c10::DispatchKey::Negative, c10::DispatchKey::Autograd})
    library.impl("check_inputs", torch::dispatch(key, torch::CppFunction::makeFallthrough()));
}

}  // namespace

std::vector<ExpectedInputs::Misplaced> ExpectedInputs::check(at::TensorList inputs) const {
  if (inputs.size() != inputs_.size())
    throw InvalidArgument("the package takes ", inputs_.size(), " tensors, not ", inputs.size());
  Values values(symbols_.size());
  bool is_solved = true;
  for (size_t i = 0; i < inputs.size(); ++i) {
    check_kind(inputs_[i], inputs[i]);
    is_solved &= check_sizes(inputs_[i], inputs[i].sizes(), values);
  }
  std::vector<Misplaced> misplaced;
  for (size_t i = 0; i < inputs.size(); ++i) {
    // A size may follow from those of later inputs.
    if (!is_solved) check_sizes(inputs_[i], inputs[i].sizes(), values);
    if (auto strides = other_strides(inputs_[i], inputs[i], values))
      misplaced.push_back({i, *std::move(strides)});
  }
  return misplaced;
}

void ExpectedInputs::refuse(const Misplaced& misplaced, const at::Tensor& input) const {
  const Input& expected = inputs_[misplaced.index];
  if (input.strides() == at::IntArrayRef(misplaced.strides))
    refuse_input(expected, "is a conjugate or negative view; pass a clone");
  refuse_input(expected, "must have the strides ", at::IntArrayRef(misplaced.strides),
               ", as its example had, not ", input.strides());
}

}  // namespace dist_c10d
