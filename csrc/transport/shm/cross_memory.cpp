#include "transport/shm/cross_memory.h"

#include <sys/uio.h>
#include <unistd.h>

#include <array>
#include <utility>

#include "base/process.h"

namespace dist_c10d {

BufferExporter::BufferExporter() : pid_(getpid()), token_(random_id() | 1) {}

bool RemoteBuffer::read(size_t offset, Bytes to) const {
  uint64_t seen = 0;
  // The kernel reads them in order.
  const std::array<iovec, 2> theirs{{{const_cast<std::byte*>(data + offset), to.size()},
                                     {const_cast<void*>(proof), sizeof(seen)}}};
  const std::array<iovec, 2> ours{{{to.data(), to.size()}, {&seen, sizeof(seen)}}};
  const ssize_t count = process_vm_readv(static_cast<pid_t>(pid), ours.data(), ours.size(),
                                         theirs.data(), theirs.size(), 0);
  return std::cmp_equal(count, to.size() + sizeof(seen)) && seen == token;
}

}  // namespace dist_c10d
