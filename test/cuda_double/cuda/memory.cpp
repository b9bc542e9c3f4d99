// Device memory, pinned memory, and copies.
#include <sys/mman.h>

#include <cstring>
#include <optional>

#include "cuda/runtime.h"

namespace cuda_double {
namespace {

constexpr int kUninitialised = 0xcd;

struct Allocation {
  std::byte* address;
  std::byte* contents;
  size_t size;
  cudaMemoryType type;
  int device = current_device();
};

class Allocations {
 public:
  static Allocations& instance() {
    static auto* const allocations = new Allocations;
    return *allocations;
  }

  void* add(size_t size, cudaMemoryType type) {
    check_unsafe_call();
    ++cuda_double_counts.allocations;
    std::byte* contents = map(size, PROT_READ | PROT_WRITE);
    std::memset(contents, kUninitialised, size);
    std::byte* address = type == cudaMemoryTypeDevice ? map(size, PROT_NONE) : contents;
    const std::lock_guard lock(mutex_);
    by_end_.emplace(address + size, Allocation{address, contents, size, type});
    return address;
  }

  void remove(const void* pointer) {
    check_unsafe_call();
    if (pointer == nullptr) return;
    synchronize_device();
    const auto found = find(pointer);
    if (!found) throw cudaErrorInvalidValue;
    const std::lock_guard lock(mutex_);
    by_end_.erase(found->address + found->size);
    munmap(found->contents, found->size);
    if (found->address != found->contents) munmap(found->address, found->size);
  }

  std::optional<Allocation> find(const void* pointer) {
    const std::lock_guard lock(mutex_);
    const auto found = by_end_.upper_bound(pointer);
    if (found == by_end_.end() || pointer < found->second.address) return std::nullopt;
    return found->second;
  }

 private:
  static std::byte* map(size_t size, int protection) {
    void* address = mmap(nullptr, size, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (address == MAP_FAILED) throw cudaErrorMemoryAllocation;
    return static_cast<std::byte*>(address);
  }

  std::mutex mutex_;
  std::map<const void*, Allocation> by_end_;
};

bool is_pageable(const void* pointer) { return !Allocations::instance().find(pointer); }

void copy(void* destination, const void* source, size_t size, cudaStream_t stream) {
  if (size == 0) return;
  ++cuda_double_counts.copies;
  std::byte* to = host_address(destination);
  const std::byte* from = host_address(source);
  // Pageable memory has been read, or written, by the time that the call returns.
  if (is_pageable(source)) {
    return launch(stream, [to, staged = std::vector(from, from + size)] {
      std::memcpy(to, staged.data(), staged.size());
    });
  }
  launch(stream, [=] { std::memmove(to, from, size); });
  if (is_pageable(destination) && capture_id(stream) == 0) resolve(stream).queue.end().wait();
}

}  // namespace

std::byte* host_address(const void* pointer) {
  auto* address = static_cast<std::byte*>(const_cast<void*>(pointer));
  const auto found = Allocations::instance().find(pointer);
  return found ? found->contents + (address - found->address) : address;
}

}  // namespace cuda_double

using namespace cuda_double;

extern "C" {

cudaError_t cudaMalloc(void** pointer, size_t size) {
  return api([&] { *pointer = Allocations::instance().add(size, cudaMemoryTypeDevice); });
}

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned /*flags*/) {
  return api([&] { *pointer = Allocations::instance().add(size, cudaMemoryTypeHost); });
}

cudaError_t cudaFree(void* pointer) {
  return api([&] { Allocations::instance().remove(pointer); });
}

cudaError_t cudaFreeHost(void* pointer) { return cudaFree(pointer); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {};
  if (const auto found = Allocations::instance().find(pointer)) {
    attributes->type = found->type;
    attributes->device = found->device;
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* destination, const void* source, size_t size,
                            cudaMemcpyKind /*kind*/, cudaStream_t stream) {
  return api([&] { copy(destination, source, size, stream); });
}

cudaError_t cudaMemcpy(void* destination, const void* source, size_t size, cudaMemcpyKind kind) {
  const cudaError_t status = cudaMemcpyAsync(destination, source, size, kind, nullptr);
  return status == cudaSuccess ? cudaStreamSynchronize(nullptr) : status;
}

cudaError_t cudaMemcpyPeerAsync(void* destination, int /*to_device*/, const void* source,
                                int /*from_device*/, size_t size, cudaStream_t stream) {
  return api([&] { copy(destination, source, size, stream); });
}

cudaError_t cudaMemsetAsync(void* destination, int value, size_t size, cudaStream_t stream) {
  ++cuda_double_counts.kernels;
  return api([&] {
    launch(stream, [=, to = host_address(destination)] { std::memset(to, value, size); });
  });
}
}
