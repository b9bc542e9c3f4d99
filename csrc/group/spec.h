// What a group is made from.
#pragma once

#include <string>

#include "backend/backend.h"
#include "base/member.h"
#include "dist_c10d/store.h"
#include "membership/overlay.h"

namespace dist_c10d {

struct Credentials;

enum class Role : uint8_t {
  Plain,
  /// It answers to "world" too.
  World,
  /// It serves a torch.distributed group, and ends with that.
  TorchBackend,
};

/// Where a default group first met, and so where a replacement for a member will come.
struct Origin {
  Store store;
  std::string meeting;
  /// Another member serves the store, whose replacement would serve a new one at that address.
  bool goes_with_rank_0 = false;
  /// What this member showed there.
  std::shared_ptr<const Credentials> credentials;
};

/// All that is needed to connect a group, and to connect it again.
struct GroupSpec {
  std::string name;
  Role role = Role::Plain;
  /// As `canonical_backend` gives it.
  std::string backend;
  int rank = 0;
  /// By group rank.
  std::vector<int> global_ranks;
  Duration timeout{};
  bool high_priority_stream = false;
  bool check_calls = false;
  /// The job's part of the store. Adopted groups have none.
  std::optional<Store> store;
  /// Shared by a default group, its successors and their subgroups. 0 if our rendezvous gave none.
  uint64_t job = 0;
  /// For a default group that has all the ranks that it began with.
  std::optional<Origin> origin;
  /// What the job's members show each other. Null if our rendezvous has not been needed.
  std::shared_ptr<const Credentials> credentials;
};

struct Connection {
  Backends backends;
  uint64_t id = 0;
  int rank = 0;
  Members members;
  /// None for backends from others.
  std::unique_ptr<Overlay> overlay;
  uint64_t job = 0;
  /// With a secret that only these members have. Null for backends from others.
  std::shared_ptr<const Credentials> credentials;
};

}  // namespace dist_c10d
