// An in-place call sends no gradient back. So what it makes of a tensor that needs one gets a mark,
// at which backward raises.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>

#include <vector>

namespace dist_c10d {

inline bool needs_gradient(const at::Tensor& tensor) {
  // Most tensors have never met autograd, which is quicker to ask.
  return tensor.unsafeGetTensorImpl()->autograd_meta() != nullptr && tensor.requires_grad() &&
         c10::GradMode::is_enabled();
}

/// One of a tensor's equal parts, in the order of its elements.
struct Part {
  int index = 0;
  int count = 1;
};

/// `sources` are this member's tensors whose gradients would be wrong. An output that requires grad
/// of its own accord, as a parameter does, is left as it is. `requires_grad_()` removes a mark.
void mark_cut(const char* call, const std::vector<at::Tensor>& outputs,
              const std::vector<at::Tensor>& sources, Part part = {});
/// For a tensor that is sent one way. What this thread receives next may be in exchange for it.
void note_sent(const at::Tensor& source);
/// For outputs whose source is another member's.
void mark_received(const char* call, const std::vector<at::Tensor>& outputs);
/// For outputs that are about to be overwritten.
void unmark(c10::ArrayRef<const at::Tensor*> outputs);
/// Whether it has no history but marks.
bool has_only_marks(const at::Tensor& tensor);

/// Throws `InvalidArgument` unless that part of a marked output's gradient is all zeros.
void check_is_not_cut(std::string_view call, const at::Tensor& gradient, Part part = {});

}  // namespace dist_c10d
