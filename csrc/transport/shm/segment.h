#pragma once

#include <cstddef>

#include "base/descriptor.h"

namespace dist_c10d {

/// A mapping of memory that no file names. It goes when the last process that holds it does, and
/// does not count against /dev/shm. Pages start as zeros, and are allocated when first touched.
class Segment {
 public:
  /// These throw `std::system_error`.
  static Descriptor create(size_t size);
  Segment(const Descriptor& memory, size_t size);

  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  std::byte* data() const { return data_; }

 private:
  std::byte* data_ = nullptr;
  size_t size_;
};

}  // namespace dist_c10d
