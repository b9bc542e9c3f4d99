#pragma once

#include <map>
#include <memory>
#include <set>
#include <unordered_map>

#include "base/process.h"
#include "frontend/connect.h"
#include "group/group.h"

namespace dist_c10d {

inline const std::string kWorld = "world";
/// The default group of torch.distributed, when that runs on our backend.
inline const std::string kTorchWorld = "torch:0";

/// Owns live groups, by name. There is one for the process, one for each rank of `run_local`, and
/// one for each shard set. Its lock is never held while a group is used, or let go of.
class Frontend : public std::enable_shared_from_this<Frontend> {
 public:
  /// `check_wait` throws if there is no point in waiting further for a group's members.
  explicit Frontend(std::function<void()> check_wait = [] {})
      : check_wait_(std::move(check_wait)) {}

  static Frontend& current();
  static Frontend& of_process();
  /// Makes this the current frontend of the thread, and of the tasks that libtorch starts for it.
  void run_as_current(const std::function<void()>& body);

  /// Null if there is none.
  std::shared_ptr<Group> find(const std::string& name) const;
  /// The same, but without a default group of our own, that of torch.distributed stands in.
  std::shared_ptr<Group> resolve(const std::string& name) const;
  /// As `resolve`, but throws `GroupNotFound`, which lists the live names.
  std::shared_ptr<Group> get(const std::string& name) const;
  // The same two for a call, which under DIST_C10D_AUTO_INIT creates a group that is missing.
  std::shared_ptr<Group> resolve_or_create(const ProcessGroup& handle) const;
  std::shared_ptr<Group> get_or_create(const ProcessGroup& handle) const;
  /// Also throws `WrongShard`, or `InvalidArgument` for an inert handle.
  std::shared_ptr<Group> get(const ProcessGroup& handle) const;
  std::vector<std::shared_ptr<Group>> groups() const;
  bool is_local() const { return this != &of_process(); }

  /// `observer` is told of each name that the process's frontend binds or frees. There is one.
  static void observe_names(void (*observer)(const std::string& name)) {
    name_observer_ = observer;
  }

  /// Connects with what it is given, and may amend the spec.
  using Connect = std::function<Connection(GroupSpec&, const Deadline&)>;
  /// Holds the group's names while it connects.
  ProcessGroup create(GroupSpec spec, const Connect& connect);
  /// Closes `old`, and connects its successor under the same names. If that fails, `old` stays.
  /// `check` throws if there is no point in waiting further.
  void reconnect(const std::shared_ptr<Group>& old, GroupSpec spec, const Connect& connect,
                 const std::function<void()>& check);
  /// `limit` bounds the wait for their pending work.
  void destroy(std::vector<std::shared_ptr<Group>> groups, Duration limit, bool is_exit = false);

  /// The name that an unnamed group of these ranks gets, as it does on its other members.
  std::string take_name(const std::vector<int>& global_ranks);
  /// "0", "1" and so on.
  std::string take_number();

  /// For waits on the store. It ends early on `abort`, or when `check` throws.
  Deadline deadline_in(Duration timeout, std::function<void()> check) const;
  /// Fails every group, and every rendezvous now or later.
  void abort(const std::string& reason);
  void dump_trace(const std::string& path) const;

 private:
  std::shared_ptr<Group> open(GroupSpec spec, std::shared_ptr<Hooks> hooks, const Connect& connect,
                              std::function<void()> check);
  /// Points `names` at `group` or, if that is null, frees them.
  void bind(const std::vector<std::string>& names, const std::shared_ptr<Group>& group);
  static bool has_lost_groups_in_a_fork() {
    return last_creating_generation_ >= 0 && last_creating_generation_ != fork_generation();
  }
  std::vector<std::string> names_of(const Group& group) const;
  std::vector<GroupTrace> traces() const;
  void dump_after_failure(int global_rank) const;

  /// Outlives a fork, unlike the frontend, so that a child can be told where its groups went.
  static inline std::atomic<int64_t> last_creating_generation_ = -1;

  static inline void (*name_observer_)(const std::string&) = nullptr;

  const std::function<void()> check_wait_;

  mutable QuickMutex mutex_;
  std::unordered_map<std::string, std::shared_ptr<Group>> groups_ GUARDED_BY(mutex_);
  std::set<std::string> names_being_created_ GUARDED_BY(mutex_);
  std::map<std::vector<int>, int> unnamed_counts_ GUARDED_BY(mutex_);
  int numbered_count_ GUARDED_BY(mutex_) = 0;
  std::optional<std::string> abort_reason_ GUARDED_BY(mutex_);
};

}  // namespace dist_c10d
