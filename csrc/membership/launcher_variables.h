// What each launcher says in the environment. A variable is read only when asked for, and a
// malformed one is an `InvalidArgument`.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>

namespace dist_c10d {

std::optional<int64_t> integer_variable(const char* name);

struct LauncherVariables {
  const char* launcher;
  const char* rank;
  const char* size;
  const char* local_rank;
  const char* local_size;
  /// What tells one of its jobs from another, or an empty string.
  std::string (*job_id)();

  /// `size`, unless another variable takes its place.
  const char* size_in_force() const;
};

extern const LauncherVariables kTorchrun;
extern const LauncherVariables kOpenMpi;
extern const LauncherVariables kMpich;
extern const LauncherVariables kSlurm;
/// The one that is most likely to have been started by the others comes first.
inline constexpr std::array kLaunchers = {&kTorchrun, &kOpenMpi, &kMpich, &kSlurm};

/// Whether Slurm's variables describe a batch script or salloc's shell, and not a task of srun's.
bool is_outside_slurm_step();
std::optional<int64_t> slurm_tasks_on_this_node();
std::optional<std::string> slurm_first_node();

}  // namespace dist_c10d
