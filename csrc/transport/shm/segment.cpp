#include "transport/shm/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace dist_c10d {
namespace {

void require(bool succeeded, const char* what) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), what);
}

}  // namespace

Descriptor Segment::create(size_t size) {
  // Going past the limit would raise SIGXFSZ.
  rlimit file_size{};
  if (getrlimit(RLIMIT_FSIZE, &file_size) == 0 && size > file_size.rlim_cur) {
    throw std::system_error(EFBIG, std::generic_category(), "shared memory is beyond ulimit -f");
  }
  Descriptor memory(memfd_create("dist_c10d", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  require(static_cast<bool>(memory), "memfd_create");
  require(ftruncate(memory.get(), static_cast<off_t>(size)) == 0, "sizing shared memory");
  // Touching a page that somebody had cut off would be a SIGBUS.
  require(fcntl(memory.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0,
          "sealing shared memory");
  return memory;
}

Segment::Segment(const Descriptor& memory, size_t size) : size_(size) {
  struct stat status{};
  require(fstat(memory.get(), &status) == 0, "receiving shared memory");
  errno = EINVAL;
  require(status.st_size == static_cast<off_t>(size), "shared memory of another size");
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, memory.get(), 0);
  require(data != MAP_FAILED, "mapping shared memory");
  data_ = static_cast<std::byte*>(data);
  madvise(data, size, MADV_DONTFORK);  // A forked child would keep it alive.
}

Segment::~Segment() { munmap(data_, size_); }

}  // namespace dist_c10d
