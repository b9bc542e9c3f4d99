// GPU streams, through libtorch's device-neutral interface, which needs no CUDA header.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace dist_c10d {

inline c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

/// A stream for an asynchronous call, which starts after what the current one holds so far. The
/// allocator will not reuse the tensors' memory before that stream is done with it.
inline c10::Stream branch_stream(c10::Device device, c10::ArrayRef<const at::Tensor*> tensors) {
  const c10::impl::VirtualGuardImpl api(device.type());
  const c10::Stream branch = api.getStreamFromGlobalPool(device);
  c10::Event ready(device.type());
  ready.record(api.getStream(device));
  ready.block(branch);
  for (const at::Tensor* tensor : tensors) {
    if (tensor->device() != device) continue;
    for (const at::Tensor& part : tensor->is_sparse()
                                      ? std::vector{tensor->_indices(), tensor->_values()}
                                      : std::vector{*tensor}) {
      api.recordDataPtrOnStream(part.storage().data_ptr(), branch);
    }
  }
  return branch;
}

}  // namespace dist_c10d
