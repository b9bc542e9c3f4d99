#include "communicator.h"

#include <dist_c10d/embedding.h>
#include <dist_c10d/errors.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <set>

#include "base/mutex.h"

namespace dist_c10d::mpi {
namespace {

void finalize(int exit_status, void* /*unused*/) {
  embedding::prepare_for_exit();
  // MPI_Finalize waits for the others. After a failure, mpirun should end them instead.
  if (exit_status == 0 && !has_ended()) MPI_Finalize();
}

/// The program's own MPI comes before this library's, and the two families agree on no handle.
void check_is_our_mpi() {
  std::string version(size_t{1} << 16, '\0');  // They differ on its greatest length, too.
  int length = 0;
  MPI_Get_library_version(version.data(), &length);
  if (version.starts_with("Open MPI") == std::is_pointer_v<MPI_Comm>) return;
  throw Unavailable("the program's MPI is not the one that the mpi backend was built with");
}

/// Open MPI's own plugins look its symbols up globally. So would an MPI that is loaded later, which
/// is why this waits until ours is used.
void make_mpi_global() {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&make_mpi_global), &self);
  dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_GLOBAL);
}

void initialize() {
  check_is_our_mpi();
  make_mpi_global();
  int is_initialized = 0;
  int level = MPI_THREAD_SINGLE;
  MPI_Initialized(&is_initialized);
  if (is_initialized != 0) {
    MPI_Query_thread(&level);
  } else {
    check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level));
    on_exit(finalize, nullptr);
  }
  if (level != MPI_THREAD_MULTIPLE) throw Unavailable("the mpi backend needs MPI_THREAD_MULTIPLE");
}

/// A communicator on which the program itself can have no receive pending.
struct Parent {
  MPI_Comm comm = MPI_COMM_NULL;
  /// Its processes' ranks in MPI_COMM_WORLD.
  std::set<int> members;
};

/// `members` are ranks in MPI_COMM_WORLD, in the order that they will have.
MPI_Comm make_from(MPI_Comm parent, const std::vector<int>& members) {
  // Open MPI sends messages of its own with this tag on `parent`, so it is an unlikely one.
  constexpr int kTag = 32'749;
  MPI_Group world = MPI_GROUP_NULL;
  MPI_Group group = MPI_GROUP_NULL;
  MPI_Comm comm = MPI_COMM_NULL;
  check(MPI_Comm_group(MPI_COMM_WORLD, &world));
  check(MPI_Group_incl(world, static_cast<int>(members.size()), members.data(), &group));
  check(MPI_Comm_create_group(parent, group, kTag, &comm));
  MPI_Group_free(&group);
  MPI_Group_free(&world);
  return comm;
}

/// The oldest that has all the members. They made it together, so they all choose the same.
MPI_Comm find_parent(const std::set<int>& members) {
  static struct {
    Mutex mutex;
    std::vector<Parent> all GUARDED_BY(mutex);
  } parents;
  MutexLock lock(parents.mutex);
  for (const Parent& parent : parents.all) {
    if (std::ranges::includes(parent.members, members)) return parent.comm;
  }
  lock.unlock();
  int processes = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &processes);
  MPI_Comm comm = MPI_COMM_NULL;
  if (std::ssize(members) == processes) {
    check(MPI_Comm_split(MPI_COMM_WORLD, /*color=*/0, /*key=*/0, &comm));
  } else {
    comm = make_from(MPI_COMM_WORLD, {members.begin(), members.end()});
  }
  lock.lock();
  return parents.all.emplace_back(Parent{comm, members}).comm;
}

/// Anybody may have written to the store. Only the processes of this MPI job can answer here.
void check_all_agree(MPI_Comm comm, const std::vector<int>& members, int rank) {
  std::vector<int> claims(members.size());
  check(MPI_Allgather(&rank, 1, MPI_INT, claims.data(), 1, MPI_INT, comm));
  for (int member = 0; member < std::ssize(claims); ++member) {
    if (claims[member] != member)
      throw StoreError("the store was wrong about the MPI rank of the group's rank ", member);
  }
}

}  // namespace

void check(int status) {
  if (status == MPI_SUCCESS) return;
  std::string text(MPI_MAX_ERROR_STRING, '\0');
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  throw std::runtime_error(text.substr(0, length));
}

bool has_ended() {
  int flag = 0;
  MPI_Finalized(&flag);
  return flag != 0;
}

void check_has_not_ended() {
  if (has_ended()) throw Unavailable("the program has called MPI_Finalize");
}

MPI_Comm make_communicator(c10d::Store& store, int rank, int size) {
  static std::once_flag once;
  check_has_not_ended();
  std::call_once(once, initialize);
  int own = 0;
  int processes = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &own);
  MPI_Comm_size(MPI_COMM_WORLD, &processes);
  store.set(std::to_string(rank), std::to_string(own));
  std::vector<int> members(size);
  for (int member = 0; member < size; ++member)
    members[member] = std::stoi(store.get_to_str(std::to_string(member)));
  const std::set distinct(members.begin(), members.end());
  if (std::ssize(distinct) != size || *distinct.begin() < 0 || *distinct.rbegin() >= processes ||
      members[rank] != own) {
    throw Unavailable(
        "the members are not one MPI job; start them with the mpirun of the MPI that dist_c10d was "
        "built with");
  }
  MPI_Comm comm = make_from(find_parent(distinct), members);
  MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
  check_all_agree(comm, members, rank);
  return comm;
}

}  // namespace dist_c10d::mpi
