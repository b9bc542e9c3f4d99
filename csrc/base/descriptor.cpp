#include "base/descriptor.h"

#include <pthread.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <unordered_set>

#include "base/mutex.h"
#include "base/process.h"

namespace dist_c10d {
namespace {

constinit Mutex owned_mutex;

std::unordered_set<int>& owned() REQUIRES(owned_mutex) {
  static auto* const fds = new std::unordered_set<int>;
  return *fds;
}

[[maybe_unused]] const int kClosingInChildren =
    pthread_atfork([]() ACQUIRE(owned_mutex) { owned_mutex.lock(); },
                   []() RELEASE(owned_mutex) { owned_mutex.unlock(); },
                   []() RELEASE(owned_mutex) {
                     for (const int fd : std::exchange(owned(), {})) ::close(fd);
                     owned_mutex.unlock();
                   });

}  // namespace

Descriptor::Descriptor(int fd) : fd_(fd) {
  if (fd < 0) return;
  const MutexLock lock(owned_mutex);
  owned().insert(fd);
}

int Descriptor::release() {
  const MutexLock lock(owned_mutex);
  owned().erase(fd_);
  return std::exchange(fd_, -1);
}

void Descriptor::close() {
  if (fd_ < 0) return;
  const int reported = errno;  // Callers explain a failure after cleaning up.
  const MutexLock lock(owned_mutex);
  if (owned().erase(fd_) != 0) ::close(fd_);
  fd_ = -1;
  errno = reported;
}

std::vector<Descriptor> reserve_descriptors(size_t count) {
  const std::string failure = "cannot open " + std::to_string(count) + " more descriptors";
  std::vector<Descriptor> reserved(count);
  for (Descriptor& descriptor : reserved) {
    descriptor = Descriptor(eventfd(0, EFD_CLOEXEC));
    check_system_call(bool(descriptor), failure);
  }
  return reserved;
}

}  // namespace dist_c10d
