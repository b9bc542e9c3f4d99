#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace dist_c10d {

struct LauncherVariables;

/// What torchrun, dist-c10d launch, Open MPI, MPICH or Slurm says in the environment. A variable is
/// read only when asked for, and a malformed one is an `InvalidArgument`.
class Launcher {
 public:
  /// The first of those, in that order, whose variables are set.
  Launcher();

  std::optional<int64_t> rank() const;
  std::optional<int64_t> size() const;
  std::optional<int64_t> local_rank() const;
  std::optional<int64_t> local_size() const;

  /// Throws `InvalidArgument` if the ranks that it speaks of cannot have been started: nobody ran
  /// srun, or the variables are left over from around the launcher that did start this process.
  void check_ranks_exist() const;

  /// Whether a job of this size has ranks on other hosts, if the variables show it.
  std::optional<bool> spans_hosts(int64_t size) const;

  /// MASTER_ADDR and MASTER_PORT. mpirun and srun set neither, so there a job on one host meets on
  /// loopback, one of srun's on its first node, and the port follows from the job's id.
  std::optional<std::string> master_addr() const;
  std::optional<int64_t> master_port() const;

  /// Whether torchrun's agent serves the store at that address, so that rank 0 must not.
  bool serves_store() const;

 private:
  const LauncherVariables* variables_;
};

/// DIST_C10D_JOB, else the id from whichever launcher has started this many ranks. Empty if there
/// is neither.
std::string find_job_name(int64_t size);

}  // namespace dist_c10d
