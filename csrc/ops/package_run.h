// How `Package::run` reaches the ops that its compiled code calls.
#pragma once

#include <exception>
#include <map>
#include <string>
#include <string_view>

#include "dist_c10d/process_group.h"

namespace dist_c10d {

struct PackageRun {
  const std::map<std::string, std::string>& renames;
  /// What an op threw. AOTInductor keeps only its text.
  std::exception_ptr error;

  static inline thread_local PackageRun* current = nullptr;
};

/// Returns `call(handle)`, for the handle that an op's arguments stand for.
template <class Call>
auto with_handle(std::string_view group, int64_t rank, int64_t size, int64_t shard_set, Call call) {
  PackageRun* const run = PackageRun::current;
  try {
    std::string name(group);
    if (run != nullptr && run->renames.contains(name)) name = run->renames.at(name);
    return call(ProcessGroup(std::move(name), rank, size, shard_set));
  } catch (...) {
    if (run != nullptr) run->error = std::current_exception();
    throw;
  }
}

}  // namespace dist_c10d
