// The interface of libdist_c10d_ucx.so, which is loaded on demand so that the library runs where
// UCX is missing.
#pragma once

#include <functional>
#include <vector>

#include "transport/network.h"

namespace dist_c10d {

/// A network that connects two members when one first sends to the other.
class UcxPort : public Network {
 public:
  using Network::Network;

  /// What the others need in order to reach this member.
  virtual const std::string& address() const = 0;
  /// Takes every member's, by group rank, before the first transfer.
  virtual void introduce(std::vector<std::string> addresses) = 0;
};

struct UcxSettings {
  int rank = 0;
  /// The numeric address of the only network interface that it may use.
  std::string host;
  std::shared_ptr<Doorbell> doorbell;
  void (*run_in_background)(std::function<void()> task) = nullptr;
};

struct UcxPlugin {
  /// Throws `std::runtime_error`.
  std::unique_ptr<UcxPort> (*open)(const UcxSettings& settings);
};

inline constexpr const char* kUcxPluginSymbol = "dist_c10d_ucx_plugin";

}  // namespace dist_c10d
