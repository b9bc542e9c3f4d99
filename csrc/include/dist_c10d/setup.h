// Creating, finding and destroying groups.
#pragma once

#include <map>

#include "dist_c10d/process_group.h"
#include "dist_c10d/store.h"

namespace dist_c10d {

struct InitOptions {
  /// "auto", "shm", "gloo", "nccl", "mpi", "null" or a registered name, in any letter case.
  std::string backend = "auto";
  /// "env://" (the default), "tcp://host:port" or "file:///path". Not together with `store`.
  std::string init_method;
  Duration timeout = kDefaultTimeout;
  /// -1 takes these from the URL's query or from the launcher's variables.
  int64_t world_size = -1;
  int64_t rank = -1;
  std::optional<Store> store;
  /// The group answers to "world" as well.
  std::string group_name = "world";
};

/// Creates the default group. Blocks until every process has called it.
DIST_C10D_API ProcessGroup init_process_group(const InitOptions& options = {});
DIST_C10D_API bool is_initialized();

struct GroupOptions {
  std::optional<std::string> name;
  /// By default the world's.
  std::string backend;
  Duration timeout = kDefaultTimeout;
  /// NCCL only: run on high-priority streams.
  bool high_priority_stream = false;
  /// Launch a collective on NCCL only once the members agree on it, which waits for the slowest
  /// one's CPU. DIST_C10D_CHECK_NCCL=1 does this for every group. CPU backends always compare
  /// first.
  bool check_calls = false;
};

/// Creates a group of these global ranks, sorted. Only members need to call it; others get an
/// inert handle.
DIST_C10D_API ProcessGroup new_group(std::vector<int> ranks, const GroupOptions& options = {});

/// Joins the job, unless there is a default group, and creates the groups that these handles name
/// and that are missing. A handle must record its members, or expect the world's size.
DIST_C10D_API void create_groups(std::vector<ProcessGroup> handles);

/// Lays the world out row-major, and creates this process's group along each axis, named after it.
DIST_C10D_API std::map<std::string, ProcessGroup> new_mesh(
    const std::vector<std::pair<std::string, int64_t>>& axes);

/// Creates a group that meets on a store of its own. `rank` and `size` are the new group's.
/// `group_ranks` gives the members' global ranks; if it is empty they are the group ranks, and
/// the first such group answers to "world". Unnamed groups are called "0", "1" and so on.
DIST_C10D_API ProcessGroup new_process_group_helper(int64_t size, int64_t rank,
                                                    const std::vector<int>& group_ranks,
                                                    const Store& store,
                                                    const GroupOptions& options = {});

/// The same, for a group whose members' global ranks are its own ranks, and that never answers to
/// "world".
DIST_C10D_API ProcessGroup new_standalone_group(int64_t size, int64_t rank, const Store& store,
                                                const GroupOptions& options = {});

/// Finishes the group's pending work and frees its name. Does nothing if there is no such group.
DIST_C10D_API void destroy_process_group(const ProcessGroup& group);
/// Destroys every group, except those that serve torch.distributed's.
DIST_C10D_API void destroy_process_group();

/// Throws `GroupNotFound` unless the group is live.
DIST_C10D_API ProcessGroup get_process_group_by_name(const std::string& name);
/// The name that the live group was created with.
DIST_C10D_API std::string get_name_of_process_group(const ProcessGroup& group);

DIST_C10D_API int get_rank(const ProcessGroup& group = {});
DIST_C10D_API int get_world_size(const ProcessGroup& group = {});
/// The backend's name; for "auto" what was chosen, such as "cpu:shm,cuda:nccl".
DIST_C10D_API std::string get_backend(const ProcessGroup& group = {});
DIST_C10D_API int get_group_rank(const ProcessGroup& group, int64_t global_rank);
DIST_C10D_API int get_global_rank(const ProcessGroup& group, int64_t group_rank);
DIST_C10D_API std::vector<int> get_process_group_ranks(const ProcessGroup& group = {});

struct WorldInfo {
  int rank = -1;
  int size = -1;
  /// Among the members on this host.
  int local_rank = -1;
  int local_size = -1;
  /// Empty and -1 unless the store is a TCP one.
  std::string master_addr;
  int master_port = -1;
};

/// Describes the default group or, before there is one, what the launcher's variables say.
DIST_C10D_API WorldInfo world_info();

/// The backends that can run in this process.
DIST_C10D_API std::vector<std::string> available_backends();
/// Every known backend, with the reason why it cannot run, or an empty string if it can.
DIST_C10D_API std::map<std::string, std::string> probe_backends();

}  // namespace dist_c10d
