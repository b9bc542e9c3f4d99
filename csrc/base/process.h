// The process as a whole: its identity, its forks, its signals and its libraries.
#pragma once

#include <atomic>
#include <filesystem>
#include <memory>
#include <string>

namespace dist_c10d {

/// How many forks separate this process from the one that loaded the library. A child has none of
/// its parent's threads, so it must neither use nor destroy what an earlier generation made.
unsigned fork_generation();

/// The one `T` of this process; a forked child gets a new one. It is never destroyed, so threads
/// may use it while the process exits.
template <class T>
T& process_singleton() {
  struct Instance {
    unsigned generation = fork_generation();
    T value;
  };
  static std::atomic<Instance*> current;
  Instance* seen = current.load(std::memory_order_acquire);
  while (seen == nullptr || seen->generation != fork_generation()) {
    auto fresh = std::make_unique<Instance>();
    if (current.compare_exchange_strong(seen, fresh.get())) seen = fresh.release();
  }
  return seen->value;
}

template <class T>
struct UnlessForkedAllocator : std::allocator<T> {
  UnlessForkedAllocator() = default;
  template <class U>
  UnlessForkedAllocator(const UnlessForkedAllocator<U>& other) : made_in(other.made_in) {}
  void destroy(auto* object) const {
    if (made_in == fork_generation()) std::destroy_at(object);
  }

  unsigned made_in = fork_generation();
};

/// Like `std::make_shared`, but a forked child that drops the object does not destroy it.
template <class T, class... Args>
std::shared_ptr<T> make_shared_unless_forked(Args&&... args) {
  return std::allocate_shared<T>(UnlessForkedAllocator<T>(), std::forward<Args>(args)...);
}

/// Declares that the calling thread is ending the process.
void begin_exit();
bool is_exiting();
/// From then on, stops any other thread for good. One that went on to throw, or to drop an
/// interpreter's object, would find the program half taken down, and abort it.
void park_if_exiting();

/// 63 unguessable bits.
uint64_t random_id();
std::string host_name();
/// Equal for processes that share a kernel and a network namespace, and so their loopback device
/// and their abstract Unix sockets.
uint64_t host_id();

/// Gloo and libuv write to sockets without MSG_NOSIGNAL, so a peer's death could kill this process.
/// If SIGPIPE has its default action, this gives it a handler that does nothing.
void survive_broken_pipes();
/// Lifts the soft limit on open descriptors to the hard one.
void allow_many_descriptors();

/// "<what>: <the text for errno>".
std::string system_error_text(const std::string& what);
/// Throws `std::system_error`, for errno, unless a system call has succeeded.
void check_system_call(bool succeeded, const std::string& what);

/// The one that this library lies in.
std::filesystem::path library_folder();

/// Loads libdist_c10d_NAME.so from beside this library, with `dlopen`'s `scope`. Throws
/// `Unavailable` if that fails, or if the build gave a reason for leaving it out.
void* load_plugin(const char* name, std::string_view left_out_because, int scope);

}  // namespace dist_c10d
