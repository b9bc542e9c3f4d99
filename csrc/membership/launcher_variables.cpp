#include "membership/launcher_variables.h"

#include <algorithm>

#include "base/text.h"
#include "membership/ancestors.h"

namespace dist_c10d {
namespace {

std::string torchrun_id() {
  const auto run = environment("TORCHELASTIC_RUN_ID");
  if (!run) return "";
  // Unless it is told one, torchrun calls every run "none". On one host, the port tells them apart.
  if (environment("GROUP_WORLD_SIZE") == "1")
    return *run + " at port " + environment("MASTER_PORT").value_or("");
  return run == "none" ? "" : *run;
}

std::string open_mpi_id() {
  return environment("PMIX_NAMESPACE")
      .value_or(environment("OMPI_MCA_ess_base_jobid").value_or(""));
}

/// No variable has one. But mpiexec tells its helper on every host where to reach it.
std::string mpich_id() {
  for (const Ancestor& ancestor : read_ancestors()) {
    const std::vector<std::string>& words = ancestor.arguments;
    if (words.empty() || !words.front().ends_with("hydra_pmi_proxy")) continue;
    const auto option = std::ranges::find(words, "--control-port");
    if (words.end() - option > 1) return *(option + 1);
  }
  return environment("PMI_KVSNAME").value_or("");
}

std::string slurm_id() {
  const auto job = environment("SLURM_JOB_ID");
  return job ? *job + "." + environment("SLURM_STEP_ID").value_or("batch") : "";
}

}  // namespace

const LauncherVariables kTorchrun{"torchrun",         "RANK",     "WORLD_SIZE", "LOCAL_RANK",
                                  "LOCAL_WORLD_SIZE", torchrun_id};
const LauncherVariables kOpenMpi{"Open MPI",
                                 "OMPI_COMM_WORLD_RANK",
                                 "OMPI_COMM_WORLD_SIZE",
                                 "OMPI_COMM_WORLD_LOCAL_RANK",
                                 "OMPI_COMM_WORLD_LOCAL_SIZE",
                                 open_mpi_id};
const LauncherVariables kMpich{"MPICH",           "PMI_RANK",        "PMI_SIZE",
                               "MPI_LOCALRANKID", "MPI_LOCALNRANKS", mpich_id};
const LauncherVariables kSlurm{
    "Slurm", "SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE",
    slurm_id};

const char* LauncherVariables::size_in_force() const {
  // With srun --preserve-env, SLURM_NTASKS is still the whole allocation's.
  constexpr const char* kOfStep = "SLURM_STEP_NUM_TASKS";
  return this == &kSlurm && !is_outside_slurm_step() && environment(kOfStep) ? kOfStep : size;
}

bool is_outside_slurm_step() {
  constexpr int64_t kFirstSpecialStep = 0xfffffff0;
  if (const auto step = integer_variable("SLURM_STEP_ID"))
    return *step >= kFirstSpecialStep || *step < 0;
  return environment("SLURM_JOB_ID") && !environment("SLURM_STEP_NUM_TASKS");
}

std::optional<int64_t> integer_variable(const char* name) {
  const auto text = environment(name);
  if (!text) return std::nullopt;
  const auto value = parse_integer(*text);
  if (!value) throw InvalidArgument(name, " must be a whole number, not ", quote(*text));
  return value;
}

/// Slurm lists the count for every node, as in "2(x3),1".
std::optional<int64_t> slurm_tasks_on_this_node() {
  const auto list = environment(kSlurm.local_size);
  if (!list) {
    const bool is_one_node = environment("SLURM_NNODES") == "1";
    return integer_variable(is_one_node ? kSlurm.size_in_force() : "SLURM_NTASKS_PER_NODE");
  }
  int64_t node = integer_variable("SLURM_NODEID").value_or(0);
  for (const std::string_view run : split(*list, ',')) {
    const size_t times = run.find("(x");
    node -= times == run.npos
                ? 1
                : parse_integer(run.substr(times + 2, run.size() - times - 3)).value_or(1);
    if (node < 0) return parse_integer(run.substr(0, times));
  }
  return std::nullopt;
}

/// The first name in a list such as "rack[1-2]-node[03-05,09],login".
std::optional<std::string> slurm_first_node() {
  auto list = environment("SLURM_STEP_NODELIST");
  if (!list) list = environment("SLURM_JOB_NODELIST");
  if (!list) return std::nullopt;
  enum class In : uint8_t { Name, FirstNumber, OtherNumbers } in = In::Name;
  std::string name;
  for (const char c : *list) {
    if (c == '[' || c == ']') {
      in = c == '[' ? In::FirstNumber : In::Name;
    } else if (in != In::Name && (c == '-' || c == ',')) {
      in = In::OtherNumbers;
    } else if (c == ',') {
      break;
    } else if (in != In::OtherNumbers) {
      name += c;
    }
  }
  return name;
}

}  // namespace dist_c10d
