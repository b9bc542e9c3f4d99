// Cross-memory attach: a process can read another's memory through the kernel, where it may also
// debug it. That is one copy to shared memory's two.
#pragma once

#include <atomic>
#include <cstdint>

#include "base/bytes.h"

namespace dist_c10d {

/// Where bytes lie in their owner's memory.
struct RemoteBuffer {
  int64_t pid = 0;
  const std::byte* data = nullptr;
  /// The owner keeps `token` at this address for as long as the bytes may be read. That tells a
  /// reader both that it has the right process, whatever their namespaces, and that it was in time.
  const void* proof = nullptr;
  uint64_t token = 0;

  /// False if the kernel refuses, or the owner has withdrawn it. `to` may then hold anything.
  bool read(size_t offset, Bytes to) const;
};

class BufferExporter {
 public:
  BufferExporter();
  RemoteBuffer expose(const std::byte* data) const { return {pid_, data, &token_, token_}; }
  /// Withdraws all that it has exposed, for good.
  void withdraw() { token_ = 0; }

 private:
  int64_t pid_;
  std::atomic<uint64_t> token_;
};

}  // namespace dist_c10d
