#include "cli/launch/gpus.h"

#include <dlfcn.h>
#include <sys/wait.h>

#include "cli/launch/descriptor.h"

namespace dist_c10d::cli {
namespace {

int ask_driver() {
  void* driver = ::dlopen("libcuda.so.1", RTLD_LAZY);
  if (driver == nullptr) return 0;
  const auto start = reinterpret_cast<int (*)(unsigned)>(::dlsym(driver, "cuInit"));
  const auto get_count = reinterpret_cast<int (*)(int*)>(::dlsym(driver, "cuDeviceGetCount"));
  int count = 0;
  return start && get_count && start(0) == 0 && get_count(&count) == 0 ? count : 0;
}

}  // namespace

int count_gpus() {
  // In a child, since the driver starts threads and holds the devices open.
  const pid_t child = checked(::fork(), "cannot count the GPUs");
  if (child == 0) ::_exit(ask_driver());
  int status = 0;
  checked(::waitpid(child, &status, 0), "cannot count the GPUs");
  return WIFEXITED(status) ? WEXITSTATUS(status) : 0;
}

}  // namespace dist_c10d::cli
