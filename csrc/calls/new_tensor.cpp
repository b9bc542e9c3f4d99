#include "calls/new_tensor.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/alignment.h>

namespace dist_c10d {
namespace {

/// Aligns as torch does, since kernels may round differently at another alignment. But it cuts
/// small blocks out of plain ones, which glibc caches per thread, as it does not for
/// `posix_memalign`.
class SmallBlockAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0 || bytes + c10::gAlignment > kLargestCached || c10::memoryProfilingEnabled())
      return c10::GetCPUAllocator()->allocate(bytes);
    auto* block = static_cast<uint8_t*>(::operator new(bytes + c10::gAlignment));
    const uint8_t padding = c10::gAlignment - reinterpret_cast<uintptr_t>(block) % c10::gAlignment;
    uint8_t* data = block + padding;
    data[-1] = padding;
    return {data, data, release, c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  static constexpr size_t kLargestCached = 1024;

  static void release(void* context) {
    auto* data = static_cast<uint8_t*>(context);
    ::operator delete(data - data[-1]);
  }
};

}  // namespace

at::Tensor new_cpu_tensor(at::IntArrayRef sizes, at::ScalarType dtype) {
  static auto* const allocator = new SmallBlockAllocator;  // Tensors may outlive statics.
  return at::detail::empty_generic(sizes, allocator, c10::DispatchKeySet(c10::DispatchKey::CPU),
                                   dtype, std::nullopt);
}

}  // namespace dist_c10d
