// The interface of libdist_c10d_ucx.so, which is loaded on demand so that the library runs where
// UCX is missing.
#pragma once

#include <chrono>
#include <functional>
#include <vector>

#include "transport/network/network_transport.h"

namespace dist_c10d {

/// How long to go on trying to make a connection. One that exists outlasts an outage by itself.
struct Patience {
  std::chrono::milliseconds limit{};
  /// UCX reports a peer that has closed its port just as it does one that is out of reach.
  std::function<bool(int rank)> has_left;
};

/// A transport that connects two members when one first sends to the other.
class UcxPort : public NetworkTransport {
 public:
  using NetworkTransport::NetworkTransport;

  /// What the others need in order to reach this member.
  virtual const std::string& address() const = 0;
  /// Takes every member's, by group rank, before the first transfer.
  virtual void introduce(std::vector<std::string> addresses) = 0;
  /// Until this is called, the first failure to connect is final.
  virtual void outlast_outages(Patience patience) = 0;
};

/// Bits that only the group's members can compute, and that differ with each argument.
using SecretBits = std::function<uint64_t(int purpose, int from, int to)>;

struct UcxSettings {
  int rank = 0;
  /// The numeric address of the interface on which it uses TCP.
  std::string host;
  std::shared_ptr<Doorbell> doorbell;
  void (*run_in_background)(std::function<void()> task) = nullptr;
  SecretBits secret_bits;
};

struct UcxPlugin {
  /// Throws `std::runtime_error`.
  std::unique_ptr<UcxPort> (*open)(const UcxSettings& settings);
  std::string (*describe)(const std::string& host);
};

inline constexpr const char* kUcxPluginSymbol = "dist_c10d_ucx_plugin";

}  // namespace dist_c10d
