#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "base/descriptor.h"

namespace dist_c10d {

/// A program that this process has started, and that ends with this object. Its standard input
/// closes when this process ends, whichever thread started it.
class Child {
 public:
  /// Each of the `variables` is "NAME=value", and is added to this process's.
  Child(std::vector<std::string> command, std::vector<std::string> variables);
  Child(const Child&) = delete;
  ~Child();

  pid_t pid() const { return pid_; }
  /// Such as "exited with status 1", once it has ended.
  const std::optional<std::string>& ending();

 private:
  pid_t pid_ = 0;
  Descriptor input_;
  std::optional<std::string> ending_;
};

}  // namespace dist_c10d
