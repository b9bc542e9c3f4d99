#include "calls/autograd_nodes.h"

#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <unordered_set>

namespace dist_c10d {

std::vector<at::Tensor> leaves_of(const at::Tensor& tensor) {
  std::vector<at::Tensor> leaves;
  if (!tensor.requires_grad()) return leaves;
  const NodePointer root = torch::autograd::impl::gradient_edge(tensor).function;
  std::unordered_set<torch::autograd::Node*> seen = {root.get()};
  for (std::vector unvisited = {root.get()}; !unvisited.empty();) {
    const torch::autograd::Node* node = unvisited.back();
    unvisited.pop_back();
    if (const auto* leaf = dynamic_cast<const torch::autograd::AccumulateGrad*>(node))
      leaves.push_back(leaf->variable);
    for (const torch::autograd::Edge& edge : node->next_edges()) {
      if (edge.function && seen.insert(edge.function.get()).second)
        unvisited.push_back(edge.function.get());
    }
  }
  return leaves;
}

}  // namespace dist_c10d
