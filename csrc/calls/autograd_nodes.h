#pragma once

#include <torch/csrc/autograd/function.h>

namespace dist_c10d {

/// Which pointer owns a node depends on the version of torch.
using NodePointer = decltype(torch::autograd::Edge::function);

template <class Made, class Pointer = NodePointer, class... Args>
Pointer make_node(Args&&... args) {
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<torch::autograd::Node>>) {
    // That deleter frees a long chain of nodes without recursion.
    return Pointer(new Made(std::forward<Args>(args)...), [](auto* node) { deleteNode(node); });
  } else {
    return c10::make_intrusive<Made>(std::forward<Args>(args)...);
  }
}

/// The tensors that a backward pass from this one gives gradients to.
std::vector<at::Tensor> leaves_of(const at::Tensor& tensor);

}  // namespace dist_c10d
