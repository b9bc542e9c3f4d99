#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace dist_c10d {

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

  /// Whether a job of this size has ranks on other hosts, if the variables show it.
  std::optional<bool> spans_hosts(int64_t size) const;

  /// MASTER_ADDR and MASTER_PORT. mpirun and srun set neither, so there a job on one host meets on
  /// loopback, one of srun's on its first node, and the port follows from the job's id.
  std::optional<std::string> master_addr() const;
  std::optional<int64_t> master_port() const;
  /// Tells apart jobs that derived the same port. Empty if the port was given.
  std::string job_key() const;

  /// Whether torchrun's agent serves the store at that address, so that rank 0 must not.
  bool serves_store() const;

  struct Variables;

 private:
  const Variables* variables_;
};

}  // namespace dist_c10d
