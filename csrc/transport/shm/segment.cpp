#include "transport/shm/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "base/process.h"

namespace dist_c10d {

Descriptor Segment::create(size_t size) {
  // Going past the limit would raise SIGXFSZ.
  rlimit file_size{};
  if (getrlimit(RLIMIT_FSIZE, &file_size) == 0 && size > file_size.rlim_cur) {
    throw std::system_error(EFBIG, std::generic_category(), "shared memory is beyond ulimit -f");
  }
  Descriptor memory(memfd_create("dist_c10d", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  check_system_call(static_cast<bool>(memory), "memfd_create");
  check_system_call(ftruncate(memory.get(), static_cast<off_t>(size)) == 0, "sizing shared memory");
  // Touching a page that somebody had cut off would be a SIGBUS.
  check_system_call(
      fcntl(memory.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0,
      "sealing shared memory");
  return memory;
}

Segment::Segment(const Descriptor& memory, size_t size) : size_(size) {
  struct stat status{};
  check_system_call(fstat(memory.get(), &status) == 0, "receiving shared memory");
  errno = EINVAL;
  check_system_call(status.st_size == static_cast<off_t>(size), "shared memory of another size");
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, memory.get(), 0);
  check_system_call(data != MAP_FAILED, "mapping shared memory");
  data_ = static_cast<std::byte*>(data);
  madvise(data, size, MADV_DONTFORK);  // A forked child would keep it alive.
}

Segment::~Segment() { munmap(data_, size_); }

}  // namespace dist_c10d
