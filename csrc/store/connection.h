#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "base/waiting.h"

namespace c10d {
class Store;
}

namespace dist_c10d {

struct Endpoint {
  std::string host;
  int port = -1;
  bool served_here = false;
  /// Then, if they cannot reach `host`, the store listens on the job's interface too.
  bool serves_other_hosts = false;
  /// Set once it is served here.
  bool is_loopback_only = false;
  /// libtorch made the store, and does not say who serves it.
  bool is_adopted = false;
};

/// A `c10d::Store`, made to keep its timeouts. Those hang on a frozen server or file
/// system, so each request runs on a thread that the caller can walk away from.
class StoreConnection : public std::enable_shared_from_this<StoreConnection> {
 public:
  StoreConnection(std::shared_ptr<c10d::Store> store, std::string description,
                  std::optional<Endpoint> endpoint = {});

  /// Runs `request`, which must own what it uses, and must not wait for other clients: requests
  /// take turns. Any failure is a `StoreError`.
  std::string request(Duration timeout, std::function<std::string(c10d::Store&)> request);

  const std::string& description() const { return description_; }
  /// Whether a request has ended in an error, as when the server has gone.
  bool is_broken() const { return is_broken_; }
  /// For TCP stores.
  const std::optional<Endpoint>& endpoint() const { return endpoint_; }

 private:
  std::shared_ptr<c10d::Store> store_;
  std::string description_;
  std::optional<Endpoint> endpoint_;
  unsigned fork_generation_;
  std::timed_mutex turn_;
  std::atomic<bool> is_broken_ = false;
};

}  // namespace dist_c10d
