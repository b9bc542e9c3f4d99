#include "base/process.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <fstream>
#include <system_error>

#include "base/hash.h"
#include "dist_c10d/errors.h"

namespace dist_c10d {
namespace {

unsigned generation = 0;
std::atomic<pid_t> exiting_thread = 0;
[[maybe_unused]] const int kCountingForks = pthread_atfork(nullptr, nullptr, [] {
  ++generation;
  exiting_thread = 0;
});

}  // namespace

unsigned fork_generation() { return generation; }

void begin_exit() { exiting_thread = gettid(); }

bool is_exiting() { return exiting_thread != 0; }

void park_if_exiting() {
  while (exiting_thread != 0 && exiting_thread != gettid()) pause();
}

uint64_t random_id() {
  uint64_t bits = 0;
  check_system_call(getentropy(&bits, sizeof(bits)) == 0, "getentropy");
  return bits >> 1;
}

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

uint64_t host_id() {
  std::string boot;
  if (!(std::ifstream("/proc/sys/kernel/random/boot_id") >> boot)) boot = host_name();
  struct stat network{};
  stat("/proc/thread-self/ns/net", &network);
  return mix(digest(boot), network.st_ino) >> 1;
}

void survive_broken_pipes() {
  struct sigaction action{};
  if (sigaction(SIGPIPE, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) return;
  // Unlike SIG_IGN, a handler is not passed on to the programs that this one starts.
  action.sa_handler = [](int) {};
  action.sa_flags = SA_RESTART;
  sigaction(SIGPIPE, &action, nullptr);
}

void allow_many_descriptors() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

std::string system_error_text(const std::string& what) {
  return what + ": " + std::generic_category().message(errno);
}

void check_system_call(bool succeeded, const std::string& what) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), what);
}

std::filesystem::path library_folder() {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&library_folder), &self);
  return std::filesystem::path(self.dli_fname).parent_path();
}

void* load_plugin(const char* name, std::string_view left_out_because, int scope) {
  if (!left_out_because.empty()) {
    throw Unavailable("this build of dist_c10d has no ", name, ": ", left_out_because);
  }
  const auto path = library_folder() / concat("libdist_c10d_", name, ".so");
  void* library = dlopen(path.c_str(), RTLD_NOW | scope);
  if (library == nullptr) throw Unavailable("cannot load ", name, ": ", dlerror());
  return library;
}

}  // namespace dist_c10d
