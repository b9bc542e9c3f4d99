#include "base/descriptor.h"

#include <pthread.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>
#include <system_error>
#include <unordered_set>

namespace dist_c10d {
namespace {

struct Owned {
  std::mutex mutex;
  std::unordered_set<int> fds;
};

Owned& owned() {
  static auto* const instance = [] {
    pthread_atfork([] { owned().mutex.lock(); }, [] { owned().mutex.unlock(); },
                   [] {
                     for (const int fd : owned().fds) ::close(fd);
                     owned().fds.clear();
                     owned().mutex.unlock();
                   });
    return new Owned;
  }();
  return *instance;
}

}  // namespace

Descriptor::Descriptor(int fd) : fd_(fd) {
  if (fd < 0) return;
  const std::lock_guard lock(owned().mutex);
  owned().fds.insert(fd);
}

int Descriptor::release() {
  const std::lock_guard lock(owned().mutex);
  owned().fds.erase(fd_);
  return std::exchange(fd_, -1);
}

void Descriptor::close() {
  if (fd_ < 0) return;
  const int reported = errno;  // Callers explain a failure after cleaning up.
  const std::lock_guard lock(owned().mutex);
  if (owned().fds.erase(fd_) != 0) ::close(fd_);
  fd_ = -1;
  errno = reported;
}

std::vector<Descriptor> reserve_descriptors(size_t count) {
  std::vector<Descriptor> reserved(count);
  for (Descriptor& descriptor : reserved) {
    descriptor = Descriptor(eventfd(0, EFD_CLOEXEC));
    if (descriptor) continue;
    throw std::system_error(errno, std::generic_category(),
                            "cannot open " + std::to_string(count) + " more descriptors");
  }
  return reserved;
}

}  // namespace dist_c10d
