// The table of networks, and the choice of what joins a group's members.
#pragma once

#include <optional>

#include "backend/backend.h"
#include "membership/bootstrap.h"
#include "transport/network/network_transport.h"

namespace dist_c10d {

struct NetworkEntry {
  std::string_view name;
  /// Why this process cannot use it, or an empty string.
  std::string (*probe)();
  /// Every member calls this. If it cannot join these members,
  /// all of them get `Unavailable`.
  std::unique_ptr<NetworkTransport> (*connect)(Bootstrap& bootstrap,
                                               const std::shared_ptr<Doorbell>& doorbell,
                                               const Deadline& deadline);
};

/// What joins the members.
struct Transports {
  /// Within each host.
  bool has_shm = false;
  /// For the rest.
  const NetworkEntry* network = nullptr;

  /// Such as "shm", "gloo" or "shm+gloo".
  std::string name() const;
  /// Why this process cannot use them, or an empty string.
  std::string probe() const;
};

std::vector<Transports> named_transports();

struct CpuConnection {
  Transports chosen;
  std::shared_ptr<CpuBackend> backend;
};

/// Every member calls this. Unless transports are named, it takes the best that connect. If none
/// can join the members, all get `Unavailable`.
CpuConnection connect_cpu(const std::optional<Transports>& named, Bootstrap& bootstrap,
                          const Deadline& deadline);

}  // namespace dist_c10d
