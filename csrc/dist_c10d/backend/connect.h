// From what a group is to be, to backends that reach its members.
#pragma once

#include <string>

#include "dist_c10d/backend/backend.h"
#include "dist_c10d/base/member.h"
#include "dist_c10d/rendezvous/link.h"
#include "dist_c10d/store.h"

namespace dist_c10d {

struct TorchGroup;

enum class Role : uint8_t {
  Plain,
  /// It answers to "world" too.
  World,
  /// It serves a torch.distributed group, and ends with that.
  TorchBackend,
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
};

struct Connection {
  Backends backends;
  uint64_t id = 0;
  int rank = 0;
  Members members;
  /// None for backends from others.
  std::vector<Link> links;
};

/// Meets the other members under `meeting`, a part of the store that only they use at this time.
Connection connect(const GroupSpec& spec, const Store& meeting, const Patience& patience);

/// A connection that runs on a group which somebody else owns.
Connection connect_adopted(const TorchGroup& group, const std::vector<int>& global_ranks);

}  // namespace dist_c10d
