#include "membership/launcher.h"

#include <algorithm>
#include <array>

#include "base/hash.h"
#include "base/text.h"
#include "dist_c10d/errors.h"

namespace dist_c10d {

struct Launcher::Variables {
  const char* rank;
  const char* size;
  const char* local_rank;
  const char* local_size;
  std::array<const char*, 2> job;
};

namespace {

constexpr std::array<Launcher::Variables, 4> kLaunchers = {{
    {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", {}},
    {"OMPI_COMM_WORLD_RANK",
     "OMPI_COMM_WORLD_SIZE",
     "OMPI_COMM_WORLD_LOCAL_RANK",
     "OMPI_COMM_WORLD_LOCAL_SIZE",
     {"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"}},
    {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", {"PMI_KVSNAME", "PMI_PORT"}},
    {"SLURM_PROCID",
     "SLURM_NTASKS",
     "SLURM_LOCALID",
     "SLURM_STEP_TASKS_PER_NODE",
     {"SLURM_JOB_ID", "SLURM_STEP_ID"}},
}};
const auto& kTorchrun = kLaunchers.front();
const auto& kMpich = kLaunchers[2];
const auto& kSlurm = kLaunchers.back();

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
    return integer_variable(is_one_node ? kSlurm.size : "SLURM_NTASKS_PER_NODE");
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

}  // namespace

Launcher::Launcher() : variables_(&kTorchrun) {
  const auto* found = std::ranges::find_if(
      kLaunchers, [](const Variables& names) { return environment(names.rank).has_value(); });
  if (found != kLaunchers.end()) variables_ = found;
  // srun --mpi=pmi2 sets MPICH's rank and size too, but only MPICH's own launcher the local ones.
  if (variables_ == &kMpich && !environment(kMpich.local_rank) && environment(kSlurm.rank))
    variables_ = &kSlurm;
}

std::optional<int64_t> Launcher::rank() const { return integer_variable(variables_->rank); }
std::optional<int64_t> Launcher::size() const { return integer_variable(variables_->size); }

std::optional<int64_t> Launcher::local_rank() const {
  return integer_variable(variables_->local_rank);
}

std::optional<int64_t> Launcher::local_size() const {
  return variables_ == &kSlurm ? slurm_tasks_on_this_node()
                               : integer_variable(variables_->local_size);
}

std::optional<bool> Launcher::spans_hosts(int64_t size) const {
  if (const auto here = local_size()) return *here < size;
  // Batch scripts often make RANK and WORLD_SIZE of Slurm's variables.
  const auto nodes = integer_variable("SLURM_STEP_NUM_NODES");
  return nodes > 1 ? std::optional(true) : std::nullopt;
}

std::optional<std::string> Launcher::master_addr() const {
  if (auto address = environment("MASTER_ADDR")) {
    const bool bracketed = address->starts_with('[') && address->ends_with(']');
    return bracketed ? address->substr(1, address->size() - 2) : *address;
  }
  if (variables_ != &kTorchrun && size() && size() == local_size()) return "127.0.0.1";
  return variables_ == &kSlurm ? slurm_first_node() : std::nullopt;
}

std::optional<int64_t> Launcher::master_port() const {
  if (const auto port = integer_variable("MASTER_PORT")) {
    if (*port < 1 || *port > UINT16_MAX) {
      throw InvalidArgument("MASTER_PORT must be from 1 to 65535, not ", *port);
    }
    return port;
  }
  if (variables_ == &kTorchrun) return std::nullopt;
  // Below the range from which the kernel hands out ports.
  return 20000 + digest(job_key()) % 9000;
}

std::string Launcher::job_key() const {
  std::string key;
  if (environment("MASTER_PORT")) return key;
  for (const char* name : variables_->job) {
    if (name != nullptr) key += environment(name).value_or("") + ".";
  }
  return key;
}

bool Launcher::serves_store() const {
  return lowercase(environment("TORCHELASTIC_USE_AGENT_STORE").value_or("")) == "true";
}

}  // namespace dist_c10d
