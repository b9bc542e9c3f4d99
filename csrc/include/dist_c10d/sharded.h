// A set of shards as one model, which an ordinary process calls. That process is the leader, and
// runs rank 0. Each other rank is a follower. The set's groups are its own, whatever their names.
#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include <map>
#include <unordered_map>

#include "dist_c10d/types.h"

namespace dist_c10d {

struct ShardedOptions {
  /// "host:port", at which the leader meets followers on other hosts. By default DIST_C10D_LEADER,
  /// and with neither all ranks run on this host.
  std::string address;
  /// With an address, how many ranks run on the leader's host. By default DIST_C10D_LOCAL_RANKS,
  /// or 1.
  int64_t local_ranks = -1;
  /// For joining, and for each of the model's calls on a group.
  Duration timeout = kDefaultTimeout;
};

/// What is the same in every shard of a set.
struct ModelInterface {
  /// A script's, without `self`. A package has none, and its `forward` takes its tensors in order.
  std::map<std::string, c10::FunctionSchema> methods;
  /// A package's, and what the set was saved with.
  std::map<std::string, std::string> metadata;
  /// How a package's inputs and outputs are nested in Python.
  std::vector<std::string> call_spec;
};

/// Copies share the set, and the last one to go ends its followers. Any threads may call it, and
/// they take turns.
class DIST_C10D_API ShardedModel {
 public:
  using Keywords = std::unordered_map<std::string, c10::IValue>;

  /// Runs the method on every rank, without gradients, and returns rank 0's result. That of a
  /// package is a tensor, or a tuple of them. It throws any rank's error, or `PeerLost`.
  c10::IValue run_method(const std::string& name, std::vector<c10::IValue> arguments = {},
                         const Keywords& keywords = {}) const;
  c10::IValue forward(std::vector<c10::IValue> arguments, const Keywords& keywords = {}) const {
    return run_method("forward", std::move(arguments), keywords);
  }
  /// Puts every shard back as it was saved. A set with state that has lost some refuses calls until
  /// then.
  void reset() const;
  /// Ends the followers now. Later calls throw.
  void close() const;

  int size() const;
  bool has_state() const;
  const ModelInterface& interface() const;

 private:
  class Leader;
  friend ShardedModel load_sharded(const std::string& folder, const ShardedOptions& options);

  std::shared_ptr<Leader> leader_;
};

/// Opens what Python's `save_sharded` wrote, and returns once every rank has loaded its shard.
DIST_C10D_API ShardedModel load_sharded(const std::string& folder,
                                        const ShardedOptions& options = {});

/// Runs one rank of a set for its leader, until that ends the set. -1 is the last rank.
DIST_C10D_API void follow(const std::string& folder, int64_t rank,
                          const ShardedOptions& options = {});

namespace embedding {

struct Shard {
  ModelInterface interface;
  std::function<c10::IValue(const std::string& method, std::vector<c10::IValue> arguments)> run;
};

/// The core knows no TorchScript, so the library that does gives it this.
DIST_C10D_API void set_script_loader(Shard (*load)(const std::string& path,
                                                   std::optional<c10::Device> device));

/// The first of the folders in DIST_C10D_SHARDS, and then `saved_at`, that holds the set with this
/// id. Throws `InvalidArgument` if none does.
DIST_C10D_API std::string find_shard_set(int64_t id, const std::string& saved_at);

}  // namespace embedding
}  // namespace dist_c10d
