// `dist_c10d_graph::refuse_backward`: for a tensor whose true gradient a saved graph has lost.
#include "dist_c10d/errors.h"
#include "ops/graph_op.h"

namespace dist_c10d {
namespace {

void without_autograd(const at::Tensor& /*x*/, std::string_view /*cause*/) {}

/// A leaf is the caller's own, and outlives the graph's run.
void hook_gradient(const at::Tensor& x, std::string_view cause) {
  if (x.requires_grad() && !x.is_leaf()) {
    x.register_hook([cause = std::string(cause)](const at::Tensor& gradient) {
      if (!gradient.defined()) return;
      throw InvalidArgument("backward has reached ", cause,
                            ", whose gradient the saved model does not have. To train it, write "
                            "that call with dist_c10d.functional");
    });
  }
  // A graph that is being made must get the op too.
  static const auto op = find_op<without_autograd>("refuse_backward");
  const at::AutoDispatchBelowADInplaceOrView unseen_by_autograd;
  op.call(x, cause);
}

TORCH_LIBRARY_FRAGMENT(dist_c10d_graph, library) {
  define_op<without_autograd>(library, "refuse_backward", {"x", "cause"});
  library.impl("refuse_backward", torch::dispatch(c10::DispatchKey::Meta, without_autograd));
  library.impl("refuse_backward", torch::dispatch(c10::DispatchKey::Autograd, hook_gradient));
}

}  // namespace
}  // namespace dist_c10d
