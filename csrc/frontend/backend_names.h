// Backends by name.
#pragma once

#include <c10/util/intrusive_ptr.h>

#include <string>
#include <string_view>

#include "dist_c10d/types.h"
#include "frontend/transports.h"

namespace c10d {
class Store;
}

namespace dist_c10d {

struct TorchGroup;

struct BuiltIn {
  bool has_cpu = false;
  bool has_nccl = false;
  /// For CPU tensors, unless the choice is left to the members.
  std::optional<Transports> transports;
};

/// The name in its usual spelling. Throws `InvalidArgument` if it is unknown, and `Unavailable` if
/// the backend cannot run here.
std::string canonical_backend(std::string_view name);

// These take canonical names.

/// Nothing for a registered backend.
std::optional<BuiltIn> find_built_in(std::string_view name);
/// Such as "cpu:shm,cuda:nccl".
std::string with_nccl(std::string_view transport);
/// Runs a registered backend's factory. If that fails in a way of its own, throws `Unavailable`.
TorchGroup make_registered(const std::string& name, const c10::intrusive_ptr<c10d::Store>& store,
                           int rank, int size, Duration timeout);

}  // namespace dist_c10d
