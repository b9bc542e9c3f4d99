#pragma once

#include <optional>
#include <string>
#include <vector>

#include "dist_c10d/errors.h"
#include "dist_c10d/work.h"

namespace dist_c10d {

/// A handle: a group's name, and optionally the group rank and size that its holder expects. It
/// finds the group each time it is used, so it may be made before the group, and outlive it.
class DIST_C10D_API ProcessGroup {
 public:
  /// The default group.
  ProcessGroup() = default;
  /// A `shard_set` other than 0 stands for the model and the plan that a shard was made from. A
  /// collective whose members' handles differ in it throws `WrongShard`.
  ProcessGroup(std::string name, int64_t rank = -1, int64_t size = -1, int64_t shard_set = 0);
  ProcessGroup(const char* name) : ProcessGroup(std::string(name)) {}

  /// What a process gets for a group that it is no member of.
  static ProcessGroup inert(std::string name);

  /// A copy that records the members' global ranks, by group rank, so that a loader can create the
  /// group. If it expects a rank, it expects these members too.
  ProcessGroup with_members(std::vector<int> global_ranks) const;

  /// The pickled form: a list of strings, the name first.
  std::vector<std::string> state() const;
  static ProcessGroup from_state(const std::vector<std::string>& state);

  const std::string& name() const { return name_; }
  int expected_rank() const { return expected_rank_; }
  int expected_size() const { return expected_size_; }
  int64_t shard_set() const { return shard_set_; }
  /// Null unless it records them.
  const std::vector<int>* members() const { return members_.get(); }
  bool is_inert() const { return inert_; }

  /// This process's group rank. With no live group, the expected one.
  int rank() const;
  int size() const;
  /// The members' global ranks, by group rank.
  std::vector<int> ranks() const;
  GroupStats stats() const;

  /// Every member calls this. Those with one `color` form a group, ordered by `key`, then by group
  /// rank. A negative `color` gives an inert handle.
  ProcessGroup split(int64_t color, int64_t key = 0,
                     const std::optional<std::string>& name = {}) const;
  /// Every member of disjoint groups, `size` processes in all, calls this to form one group.
  ProcessGroup merge(const std::string& name, int64_t size) const;

  /// Fails the group on every member, which ends blocked calls. Any thread may call it.
  void abort() const;
  /// The same as `destroy_process_group`.
  void shutdown() const;
  /// Why the group has failed, if it has.
  std::optional<ErrorKind> error() const;
  /// The global ranks that died, that a `Timeout` named, or that a reconnection found gone.
  std::vector<int> failed_ranks() const;
  /// Reconnects the group under its name. Every member calls this.
  void rebuild() const;
  /// Reconnects it without these global ranks. Every remaining member calls this.
  void shrink(const std::vector<int>& exclude_ranks) const;
  /// The same, without the ranks that the survivors agree have failed, by now or meanwhile.
  void shrink() const;

  // The classic interface: asynchronous calls that take group ranks.
  Work broadcast(const at::Tensor& tensor, int64_t root = 0) const;
  Work allreduce(const Tensors& tensors, ReduceOp op = ReduceOp::Sum) const;
  Work allreduce_coalesced(const Tensors& tensors, ReduceOp op = ReduceOp::Sum) const;
  Work reduce(const Tensors& tensors, ReduceOp op = ReduceOp::Sum, int64_t root = 0) const;
  Work allgather(const std::vector<Tensors>& output_lists, const Tensors& inputs) const;
  Work allgather_coalesced(const std::vector<Tensors>& output_lists, const Tensors& inputs) const;
  Work gather(const Tensors& outputs, const at::Tensor& input, int64_t root = 0) const;
  Work scatter(const at::Tensor& output, const Tensors& inputs, int64_t root = 0) const;
  Work reduce_scatter(const at::Tensor& output, const Tensors& inputs,
                      ReduceOp op = ReduceOp::Sum) const;
  Work alltoall_base(const at::Tensor& output, const at::Tensor& input,
                     const std::vector<int64_t>& output_splits = {},
                     const std::vector<int64_t>& input_splits = {}) const;
  Work alltoall(const Tensors& outputs, const Tensors& inputs) const;
  Work send(const Tensors& tensors, int64_t dst, int64_t tag = 0) const;
  Work recv(const Tensors& tensors, int64_t src, int64_t tag = 0) const;
  Work recv_anysource(const Tensors& tensors, int64_t tag = 0) const;
  Work barrier() const;

 private:
  std::string name_ = "world";
  int expected_rank_ = -1;
  int expected_size_ = -1;
  int64_t shard_set_ = 0;
  std::shared_ptr<const std::vector<int>> members_;
  bool inert_ = false;
};

/// What it expects, as in `"tp": rank 1 of 2`.
DIST_C10D_API std::string to_string(const ProcessGroup& handle);

}  // namespace dist_c10d
