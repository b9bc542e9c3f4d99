#pragma once

#include "base/key.h"
#include "store/connection.h"

namespace dist_c10d {

/// A part of a store that anybody may read and write, in which only the holders of a key are
/// believed. A value that is not signed with it, for its very name, counts as missing.
class SignedStore {
 public:
  SignedStore(Store store, Key key) : store_(std::move(store)), key_(std::move(key)) {}

  SignedStore within(const std::string& prefix) const {
    return {PrefixStore(prefix, store_), key_.derive("prefix", prefix)};
  }
  SignedStore with_timeout(Duration timeout) const { return {store_.with_timeout(timeout), key_}; }
  SignedStore with_deadline(Clock::time_point deadline) const {
    return {store_.with_deadline(deadline), key_};
  }

  void set(const std::string& name, const std::string& value) const;
  std::optional<std::string> peek(const std::string& name) const;
  /// Sets it if it holds `expected`, where an empty one matches a missing value. Returns what it
  /// holds afterwards.
  std::optional<std::string> compare_set(const std::string& name, const std::string& expected,
                                         const std::string& desired) const;
  bool erase(const std::string& name) const { return store_.delete_key(name); }

  /// For counters, which cannot be signed, and so may serve only as hints.
  const Store& unsigned_view() const { return store_; }
  const Key& key() const { return key_; }

 private:
  std::string sign(const std::string& name, const std::string& value) const;
  std::optional<std::string> verify(const std::string& name, const std::string& stored) const;

  Store store_;
  Key key_;
};

/// Changes the list of ranks under `name`, which starts empty, and returns it as changed. If
/// another process changes it meanwhile, `amend` runs again, on that one's list.
std::vector<int> amend_rank_list(const SignedStore& store, const std::string& name,
                                 const std::function<void(std::vector<int>&)>& amend);

/// A view for NCCL, which puts into its store the id that admits a process to a communicator.
/// Values are signed, and only the holders of the key can read them. Counters are neither, and
/// are seen only by `add`.
Store concealed(const SignedStore& store, Duration timeout);

}  // namespace dist_c10d
