// A mark is the `grad_fn` of the tensor that owns an output's memory, since views take their
// history from that one.
#include "calls/gradient_marks.h"

#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/variable.h>

#include <map>
#include <set>
#include <unordered_set>

#include "calls/autograd_nodes.h"
#include "dist_c10d/errors.h"

namespace dist_c10d {
namespace {

namespace autograd = torch::autograd;

at::Tensor owner_of(const at::Tensor& tensor) {
  const auto* view = autograd::impl::get_view_autograd_meta(tensor);
  return view != nullptr && view->has_bw_view() ? view->get_backward_view().base_ : tensor;
}

/// The offset, sizes and strides of an output in its owner. Empty for all of that.
using Region = std::vector<int64_t>;

Region region_of(const at::Tensor& output) {
  const at::Tensor owner = owner_of(output);
  if (owner.is_same(output) || owner.dtype() != output.dtype()) return {};
  Region region = {output.storage_offset() - owner.storage_offset()};
  region.insert(region.end(), output.sizes().begin(), output.sizes().end());
  region.insert(region.end(), output.strides().begin(), output.strides().end());
  return region;
}

using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

/// Those of the tensor that this thread last sent one way. Its own history would keep its graph.
thread_local std::vector<WeakTensor> leaves_of_last_sent;

struct MarkedOutput {
  const char* call;
  Part part;
  WeakTensor output;
  /// Without these edges, `autograd.grad` would see no reason to come to the mark.
  std::shared_ptr<const autograd::edge_list> sources;
};

using MarkedOutputs = std::map<Region, MarkedOutput>;

autograd::edge_list edges_of(const MarkedOutputs& cuts) {
  autograd::edge_list edges;
  std::set<const autograd::edge_list*> seen;
  for (const auto& [region, cut] : cuts) {
    if (seen.insert(cut.sources.get()).second)
      edges.insert(edges.end(), cut.sources->begin(), cut.sources->end());
  }
  return edges;
}

class Mark final : public autograd::Node {
 public:
  Mark(const at::Tensor& owner, MarkedOutputs cuts)
      : Node(edges_of(cuts)), strides_(owner.strides().vec()), cuts_(std::move(cuts)) {
    add_input_metadata(owner);
  }

  std::string name() const override { return "dist_c10d::cut_gradient"; }
  const MarkedOutputs& cuts() const { return cuts_; }

 private:
  autograd::variable_list apply(autograd::variable_list&& gradients) override {
    if (gradients[0].defined()) check(gradients[0].detach().to_dense());
    return autograd::variable_list(num_outputs());
  }

  void check(const at::Tensor& gradient) const {
    const at::Tensor laid_out =
        gradient.new_empty_strided(gradient.sizes(), strides_).copy_(gradient);
    for (const auto& [region, cut] : cuts_) {
      const size_t dims = region.size() / 2;
      const at::IntArrayRef layout(region);
      check_is_not_cut(cut.call,
                       region.empty() ? gradient
                                      : laid_out.as_strided(layout.slice(1, dims),
                                                            layout.slice(1 + dims), region[0]),
                       cut.part);
    }
  }

  std::vector<int64_t> strides_;
  MarkedOutputs cuts_;
};

/// That of a tensor which has had a mark.
class MarkedMeta final : public autograd::AutogradMeta {
 public:
  const Mark* mark() const { return dynamic_cast<const Mark*>(grad_fn_.get()); }
  bool is_managed_by_hand() const { return is_managed_by_hand_; }

  /// After `requires_grad_()`, the program sends the gradient back itself. That call cannot be
  /// overridden, but autograd asks this before each use.
  bool requires_grad() const override {
    const auto asks_for_gradient = [](const MarkedOutputs::value_type& entry) {
      const auto output = entry.second.output.lock();
      const auto* meta = output ? output->autograd_meta() : nullptr;
      return meta != nullptr && static_cast<const AutogradMeta*>(meta)->requires_grad_;
    };
    if (mark() != nullptr &&
        (requires_grad_ || std::ranges::any_of(mark()->cuts(), asks_for_gradient))) {
      const_cast<MarkedMeta*>(this)->grad_fn_.reset();
      is_managed_by_hand_ = true;
    }
    return AutogradMeta::requires_grad();
  }

 private:
  mutable bool is_managed_by_hand_ = false;
};

MarkedMeta* marked_meta_of(const at::Tensor& owner) {
  return dynamic_cast<MarkedMeta*>(owner.unsafeGetTensorImpl()->autograd_meta());
}

/// Makes a view take its history from its owner anew, even if it is one of several that a function
/// such as `unbind` returned.
void forget_history(const at::Tensor& output) {
  auto* view = autograd::impl::get_view_autograd_meta(output);
  if (view == nullptr || !view->has_bw_view()) return;
  view->grad_fn_.reset();
  view->set_creation_meta(autograd::CreationMeta::DEFAULT);
  view->set_attr_version(output._version() - 1);
}

/// Lets `change` edit each output's cuts. Graphs may hold the old marks, so those stay as they are.
void change_marks(const std::vector<at::Tensor>& outputs,
                  c10::function_ref<void(MarkedOutputs&, const at::Tensor&)> change) {
  std::map<c10::TensorImpl*, std::pair<at::Tensor, MarkedOutputs>> owners;
  for (const at::Tensor& output : outputs) {
    const at::Tensor owner = owner_of(output);
    const auto [entry, is_new] =
        owners.try_emplace(owner.unsafeGetTensorImpl(), owner, MarkedOutputs());
    const MarkedMeta* meta = marked_meta_of(owner);
    if (is_new && meta != nullptr && meta->mark() != nullptr)
      entry->second.second = meta->mark()->cuts();
    change(entry->second.second, output);
  }
  for (auto& [impl, entry] : owners) {
    auto& [owner, cuts] = entry;
    if (marked_meta_of(owner) == nullptr) impl->set_autograd_meta(std::make_unique<MarkedMeta>());
    marked_meta_of(owner)->grad_fn_ =
        cuts.empty() ? NodePointer() : make_node<Mark>(owner, std::move(cuts));
  }
  std::ranges::for_each(outputs, forget_history);
}

/// Whether it has no history but marks.
bool has_only_marks(const at::Tensor& tensor) {
  const MarkedMeta* meta = marked_meta_of(owner_of(tensor));
  return meta != nullptr && (!meta->requires_grad() || meta->mark() != nullptr);
}

/// For outputs that are about to be overwritten.
void unmark(TensorRefs outputs) {
  std::vector<at::Tensor> marked;
  for (const at::Tensor* output : outputs) {
    if (has_only_marks(*output)) marked.push_back(*output);
  }
  change_marks(marked, [](MarkedOutputs& cuts, const at::Tensor& output) {
    if (output.nbytes() == owner_of(output).nbytes()) return cuts.clear();
    if (const Region region = region_of(output); !region.empty()) cuts.erase(region);
  });
}

bool can_be_marked(const at::Tensor& output) {
  if (output.is_inference() || !autograd::isDifferentiableType(output.scalar_type())) return false;
  const at::Tensor owner = owner_of(output);
  const bool requires_grad = owner.requires_grad() || output.requires_grad();
  const MarkedMeta* meta = marked_meta_of(owner);
  return meta == nullptr ? !requires_grad : has_only_marks(output) && !meta->is_managed_by_hand();
}

}  // namespace

std::vector<at::Tensor> leaves_of(const at::Tensor& tensor) {
  std::vector<at::Tensor> leaves;
  if (!tensor.requires_grad()) return leaves;
  const NodePointer root = autograd::impl::gradient_edge(tensor).function;
  std::unordered_set<autograd::Node*> seen = {root.get()};
  for (std::vector unvisited = {root.get()}; !unvisited.empty();) {
    const autograd::Node* node = unvisited.back();
    unvisited.pop_back();
    if (const auto* leaf = dynamic_cast<const autograd::AccumulateGrad*>(node))
      leaves.push_back(leaf->variable);
    for (const autograd::Edge& edge : node->next_edges()) {
      if (edge.function && seen.insert(edge.function.get()).second)
        unvisited.push_back(edge.function.get());
    }
  }
  return leaves;
}

std::vector<at::Tensor> listed(TensorRefs tensors) {
  return c10::fmap(tensors, [](const at::Tensor* tensor) { return *tensor; });
}

void check_has_no_derivative(const at::Tensor& written) {
  if ((needs_gradient(written) && !has_only_marks(written) && !written.is_leaf()) ||
      written._fw_grad(/*level=*/0).defined()) {
    throw InvalidArgument(
        "autograd cannot see in-place calls, so this one would give a tensor that requires grad, "
        "or has a tangent, a wrong derivative; pass tensor.detach(), or use dist_c10d.functional");
  }
}

void mark_cut(const char* call, const std::vector<at::Tensor>& outputs,
              const std::vector<at::Tensor>& sources, Part part) {
  const auto edges = std::make_shared<autograd::edge_list>();
  for (const at::Tensor& source : sources) edges->push_back(autograd::impl::gradient_edge(source));
  std::vector<at::Tensor> unclaimed;
  std::ranges::copy_if(outputs, std::back_inserter(unclaimed), can_be_marked);
  change_marks(unclaimed, [&](MarkedOutputs& cuts, const at::Tensor& output) {
    const bool is_view_as_other_dtype = owner_of(output).dtype() != output.dtype();
    cuts.try_emplace(region_of(output), MarkedOutput{call, is_view_as_other_dtype ? Part() : part,
                                                     WeakTensor(output.getIntrusivePtr()), edges});
  });
}

void GradientMarks::overwrite(const at::Tensor& output) {
  check_has_no_derivative(output);
  overwrites_marks_ |= output.requires_grad() && has_only_marks(output);
}

/// What this thread receives next may be in exchange for what it sends now.
bool GradientMarks::note_sent() {
  sources_.erase(
      std::remove_if(sources_.begin(), sources_.end(), std::mem_fn(&at::Tensor::is_leaf)),
      sources_.end());
  if (sources_.empty()) return false;
  leaves_of_last_sent.clear();
  for (const at::Tensor& leaf : leaves_of(*sources_.back()))
    leaves_of_last_sent.emplace_back(leaf.getIntrusivePtr());
  return true;
}

void GradientMarks::update(const char* call, TensorRefs outputs, std::optional<Part> member,
                           bool keeps_old) {
  if (overwrites_marks_ && !keeps_old) unmark(outputs);
  if (sources_.empty() || outputs.empty()) return;
  if (!member) return mark_cut(call, listed(outputs), listed(sources_));
  const auto [own, part] = own_slot(outputs.size(), *member);
  mark_cut(call, {*outputs[own]}, listed(sources_), part);
  // The others may be views of the tensor that now has a mark.
  std::vector<const at::Tensor*> others = outputs.vec();
  others.erase(others.begin() + own);
  unmark(others);
}

void mark_received(const char* call, const std::vector<at::Tensor>& outputs) {
  std::vector<at::Tensor> sources;
  for (const WeakTensor& leaf : leaves_of_last_sent) {
    if (auto alive = leaf.lock()) sources.emplace_back(std::move(alive));
  }
  mark_cut(call, outputs, sources);
}

void check_is_not_cut(std::string_view call, const at::Tensor& gradient, Part part) {
  if (gradient.numel() == 0) return;
  if (!gradient.reshape({part.count, -1})[part.index].ne(0).any().item<bool>()) return;
  throw InvalidArgument(
      "backward has reached what ", call,
      " made of a tensor that requires grad, and an in-place call sends no gradient back. Use the "
      "functional form, in dist_c10d.functional, or pass the call tensor.detach()");
}

}  // namespace dist_c10d
