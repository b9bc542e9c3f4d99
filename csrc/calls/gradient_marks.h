// An in-place call sends no gradient back. So what it makes of a tensor that needs one gets a mark,
// at which backward raises.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>
#include <c10/util/SmallVector.h>

#include <vector>

namespace dist_c10d {

/// Most tensors have not, which is quicker to ask than anything else about their derivatives.
inline bool has_met_autograd(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->autograd_meta() != nullptr;
}

inline bool needs_gradient(const at::Tensor& tensor) {
  return has_met_autograd(tensor) && tensor.requires_grad() && c10::GradMode::is_enabled();
}

/// Throws `InvalidArgument` if writing the tensor, unseen by autograd, would spoil a derivative.
void check_has_no_derivative(const at::Tensor& written);

/// Which outputs a call marks.
enum class Marks : uint8_t {
  AllOutputs,
  /// Only the part that is made of this member's own input.
  OwnSlot,
  /// Nothing comes in exchange, so receivers mark what they get, unless it is a leaf: a parameter.
  Received,
};

/// One of a tensor's equal parts, in the order of its elements.
struct Part {
  int index = 0;
  int count = 1;
};

/// Where a member's own input lies among the outputs of a gather: a list, or one tensor for all.
inline std::pair<size_t, Part> own_slot(size_t outputs, Part member) {
  return outputs == 1 ? std::pair(size_t{0}, member) : std::pair<size_t, Part>(member.index, {});
}

using TensorRefs = c10::ArrayRef<const at::Tensor*>;

std::vector<at::Tensor> listed(TensorRefs tensors);

/// What one call does to marks. The tensors that it is told of must outlive it.
class GradientMarks {
 public:
  void reads(const at::Tensor& input) {
    if (needs_gradient(input)) sources_.push_back(&input);
  }
  void writes(const at::Tensor& output) {
    if (has_met_autograd(output)) overwrite(output);
  }
  /// Returns whether the receivers are to mark what they get.
  bool send_one_way() { return !sources_.empty() && note_sent(); }
  bool may_change() const { return overwrites_marks_ || !sources_.empty(); }
  /// With `member`, only its own slot is marked. With `keeps_old`, the outputs' old values count.
  void update(const char* call, TensorRefs outputs, std::optional<Part> member, bool keeps_old);

 private:
  void overwrite(const at::Tensor& output);
  bool note_sent();

  /// The inputs that need a gradient.
  c10::SmallVector<const at::Tensor*, 2> sources_;
  bool overwrites_marks_ = false;
};

/// `sources` are this member's tensors whose gradients would be wrong. An output that requires grad
/// of its own accord, as a parameter does, is left as it is. `requires_grad_()` removes a mark.
void mark_cut(const char* call, const std::vector<at::Tensor>& outputs,
              const std::vector<at::Tensor>& sources, Part part = {});
/// For outputs whose source is another member's.
void mark_received(const char* call, const std::vector<at::Tensor>& outputs);

/// Throws `InvalidArgument` unless that part of a marked output's gradient is all zeros.
void check_is_not_cut(std::string_view call, const at::Tensor& gradient, Part part = {});

}  // namespace dist_c10d
