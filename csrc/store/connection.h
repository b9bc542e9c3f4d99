#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "base/mutex.h"
#include "base/process.h"
#include "base/waiting.h"
#include "dist_c10d/store.h"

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

/// Where a `Store` keeps its keys. The methods mean what they do there. They are called one at a
/// time, so none may wait for another client.
class StoreBackend {
 public:
  virtual ~StoreBackend() = default;

  virtual void set(const std::string& key, const std::string& value) = 0;
  virtual std::string compare_set(const std::string& key, const std::string& expected,
                                  const std::string& desired) = 0;
  virtual int64_t add(const std::string& key, int64_t amount) = 0;
  virtual bool check(const std::vector<std::string>& keys) = 0;
  virtual bool delete_key(const std::string& key) = 0;
  virtual int64_t num_keys() = 0;
};

/// A backend, made to keep its timeouts. It would hang on a frozen server or file system, so each
/// request runs on a thread that the caller can walk away from.
class StoreConnection : public std::enable_shared_from_this<StoreConnection> {
 public:
  StoreConnection(std::shared_ptr<StoreBackend> backend, std::string description,
                  std::optional<Endpoint> endpoint = {})
      : backend_(std::move(backend)),
        description_(std::move(description)),
        endpoint_(std::move(endpoint)) {}

  const std::string& description() const { return description_; }
  /// Whether a request has ended in an error, as when the server has gone.
  bool is_broken() const { return is_broken_; }
  /// For TCP stores.
  const std::optional<Endpoint>& endpoint() const { return endpoint_; }

 private:
  friend class Store;

  /// Calls `method` on the backend, with copies of the arguments. Any failure is a `StoreError`.
  auto request(Duration timeout, const auto& method, const auto&... arguments);

  TimedMutex turn_;
  const std::shared_ptr<StoreBackend> backend_ GUARDED_BY(turn_);
  const std::string description_;
  const std::optional<Endpoint> endpoint_;
  const unsigned fork_generation_ = fork_generation();
  std::atomic<bool> is_broken_ = false;
};

/// Reads without waiting, and without a gap in which another process could delete the value.
std::optional<std::string> peek(const Store& store, const std::string& key);

}  // namespace dist_c10d
