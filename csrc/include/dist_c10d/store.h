#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "dist_c10d/types.h"

namespace dist_c10d {

class StoreConnection;

/// A key-value store through which processes find each other. Copies share one store. Values are
/// arbitrary bytes. Every method is thread-safe, and throws `StoreError` within the timeout.
class DIST_C10D_API Store {
 public:
  explicit Store(std::shared_ptr<StoreConnection> connection);

  void set(const std::string& key, const std::string& value) const;
  /// Waits for the key.
  std::string get(const std::string& key) const;
  /// Adds to a decimal counter that starts at 0, and returns its new value.
  int64_t add(const std::string& key, int64_t amount) const;
  /// Sets the key if it holds `expected` (an empty one matches a missing key). Returns the key's
  /// value afterwards, or `expected` if it is still missing.
  std::string compare_set(const std::string& key, const std::string& expected,
                          const std::string& desired) const;
  void wait(const std::vector<std::string>& keys, Duration timeout = kDefaultTimeout) const;
  /// Whether all the keys are there.
  bool check(const std::vector<std::string>& keys) const;
  bool delete_key(const std::string& key) const;
  /// Counts the whole store's keys, whatever the prefix.
  int64_t num_keys() const;

  /// A view of the same store whose calls have another timeout.
  Store with_timeout(Duration timeout) const;
  /// A view for a series of calls: if the store stops answering, they give up at `deadline`, though
  /// each gets a moment even after it.
  Store with_deadline(std::chrono::steady_clock::time_point deadline) const;
  const StoreConnection& connection() const { return *connection_; }

 protected:
  void add_prefix(const std::string& prefix);

 private:
  Duration time_to_answer() const;
  std::string full_key(const std::string& key) const;

  std::shared_ptr<StoreConnection> connection_;
  std::string prefix_;
  Duration timeout_;
  std::chrono::steady_clock::time_point deadline_ = std::chrono::steady_clock::time_point::max();
};

/// For the threads of one process.
class DIST_C10D_API HashStore : public Store {
 public:
  HashStore();
};

/// For processes that share a file system. The last of `num_workers` to let go removes the file;
/// with -1 it stays.
class DIST_C10D_API FileStore : public Store {
 public:
  explicit FileStore(const std::string& path, int64_t num_workers = -1,
                     Duration timeout = kDefaultTimeout);
};

struct TCPStoreOptions {
  /// Serve the store, on `host`'s addresses only. Port 0 picks a free one.
  bool is_master = false;
  Duration timeout = kDefaultTimeout;
};

class DIST_C10D_API TCPStore : public Store {
 public:
  TCPStore(const std::string& host, int64_t port, const TCPStoreOptions& options = {});
  int port() const;
  /// For a view of a `TCPStore`.
  static int port_of(const Store& store);
};

/// The keys of `store` under a prefix. Different prefixes never share a key.
class DIST_C10D_API PrefixStore : public Store {
 public:
  PrefixStore(const std::string& prefix, const Store& store) : Store(store) { add_prefix(prefix); }
};

}  // namespace dist_c10d
