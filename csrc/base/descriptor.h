#pragma once

#include <cstddef>
#include <utility>
#include <vector>

namespace dist_c10d {

/// Owns a file descriptor. A forked child does not inherit it: a copy there would keep a socket
/// open, and so hide this process's death from its peers.
class Descriptor {
 public:
  Descriptor() = default;
  /// Takes what a system call returned; -1 gives an empty one.
  explicit Descriptor(int fd);
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    other.close();
    return *this;
  }
  ~Descriptor() { close(); }

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }
  /// Gives the descriptor away, still open.
  int release();
  void close();

 private:
  int fd_ = -1;
};

/// Holds this many, or throws `std::system_error`. It is for asking ahead of code that would abort
/// the process if it ran out.
std::vector<Descriptor> reserve_descriptors(size_t count);

}  // namespace dist_c10d
