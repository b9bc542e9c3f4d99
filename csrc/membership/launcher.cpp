#include "membership/launcher.h"

#include <algorithm>
#include <array>
#include <fstream>
#include <sstream>

#include "base/hash.h"
#include "base/limits.h"
#include "base/socket.h"
#include "base/text.h"

namespace dist_c10d {

struct LauncherVariables {
  const char* launcher;
  const char* rank;
  const char* size;
  const char* local_rank;
  const char* local_size;
  /// What tells one of its jobs from another, or an empty string.
  std::string (*job_id)();
};

namespace {

std::optional<int64_t> integer_variable(const char* name) {
  const auto text = environment(name);
  if (!text) return std::nullopt;
  const auto value = parse_integer(*text);
  if (!value) throw InvalidArgument(name, " must be a whole number, not ", quote(*text));
  return value;
}

/// The folders in /proc of this process and of those that it descends from, as far as they can be
/// read.
std::vector<std::string> ancestors() {
  std::vector<std::string> folders;
  for (std::string pid = "self"; std::ifstream("/proc/" + pid + "/environ");) {
    // "pid (name) state parent ...", where the name may hold any character.
    std::string stat;
    std::string state;
    std::getline(std::ifstream(folders.emplace_back("/proc/" + pid) + "/stat"), stat, '\0');
    if (!(std::istringstream(stat.substr(stat.rfind(')') + 1)) >> state >> pid)) break;
  }
  return folders;
}

/// As `environment` would have given it when that process's program began.
std::optional<std::string> variable_of(const std::string& ancestor, const std::string& name) {
  std::ifstream variables(ancestor + "/environ");
  for (std::string item; std::getline(variables, item, '\0');) {
    if (!item.starts_with(name + '=')) continue;
    const std::string_view value = trim(std::string_view(item).substr(name.size() + 1));
    if (!value.empty()) return std::string(value);
  }
  return std::nullopt;
}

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
  for (const std::string& ancestor : ancestors()) {
    std::ifstream arguments(ancestor + "/cmdline");
    std::string word;
    if (!std::getline(arguments, word, '\0') || !word.ends_with("hydra_pmi_proxy")) continue;
    while (std::getline(arguments, word, '\0')) {
      if (word == "--control-port" && std::getline(arguments, word, '\0')) return word;
    }
  }
  return environment("PMI_KVSNAME").value_or("");
}

std::string slurm_id() {
  const auto job = environment("SLURM_JOB_ID");
  return job ? *job + "." + environment("SLURM_STEP_ID").value_or("batch") : "";
}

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
/// The one that is most likely to have been started by the others comes first.
constexpr std::array kLaunchers = {&kTorchrun, &kOpenMpi, &kMpich, &kSlurm};

/// Whether Slurm's variables describe a batch script or salloc's shell, and not a task of srun's.
bool is_outside_slurm_step() {
  constexpr int64_t kFirstSpecialStep = 0xfffffff0;
  if (const auto step = integer_variable("SLURM_STEP_ID"))
    return *step >= kFirstSpecialStep || *step < 0;
  return environment("SLURM_JOB_ID") && !environment("SLURM_STEP_NUM_TASKS");
}

/// The launcher's variable for the size, unless another takes its place.
const char* size_in_force(const LauncherVariables& names) {
  // With srun --preserve-env, SLURM_NTASKS is still the whole allocation's.
  constexpr const char* kOfStep = "SLURM_STEP_NUM_TASKS";
  return &names == &kSlurm && !is_outside_slurm_step() && environment(kOfStep) ? kOfStep
                                                                               : names.size;
}

/// Slurm lists the count for every node, as in "2(x3),1".
std::optional<int64_t> slurm_tasks_on_this_node() {
  const auto list = environment(kSlurm.local_size);
  if (!list) {
    const bool is_one_node = environment("SLURM_NNODES") == "1";
    return integer_variable(is_one_node ? size_in_force(kSlurm) : "SLURM_NTASKS_PER_NODE");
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

bool is_set(const LauncherVariables* names) {
  // srun --mpi=pmi2 sets MPICH's rank and size too, but only MPICH's own launcher the local ones.
  if (names == &kMpich && !environment(kMpich.local_rank) && environment(kSlurm.rank)) return false;
  return environment(names->rank).has_value();
}

/// For a launcher that is not the chosen one, whose variables need not be well formed.
std::optional<int64_t> number_in(const char* name) {
  return parse_integer(environment(name).value_or(""));
}

std::string spell_out(const LauncherVariables& names) {
  const auto assignment = [](const char* name) {
    return concat(name, "=", printable(environment(name).value_or("")));
  };
  return assignment(names.rank) + " and " + assignment(size_in_force(names));
}

/// Whether `inner` was set by a program that `outer` started.
bool is_nested(const LauncherVariables& inner, const LauncherVariables& outer) {
  // The ancestor nearest to this process that lacks one set of variables shows which came last.
  for (const std::string& ancestor : ancestors()) {
    const auto has = [&](const LauncherVariables& names) {
      return variable_of(ancestor, names.rank) == environment(names.rank) &&
             variable_of(ancestor, names.size) == environment(names.size);
    };
    if (has(inner) != has(outer)) return has(outer);
    if (!has(inner)) break;
  }
  return &inner != &kTorchrun || environment("TORCHELASTIC_RUN_ID") ||
         number_in(inner.size) > number_in(size_in_force(outer));
}

struct MasterAddr {
  std::string host;
  std::optional<int64_t> port;
};

/// It may be in quotes, which Docker's files of variables keep, and may end in a port.
std::optional<MasterAddr> read_master_addr() {
  const auto given = environment("MASTER_ADDR");
  if (!given) return std::nullopt;
  const auto strip = [](std::string_view text, char open, char close) {
    const bool is_enclosed = text.size() > 1 && text.front() == open && text.back() == close;
    return is_enclosed ? trim(text.substr(1, text.size() - 2)) : text;
  };
  std::string_view host = strip(strip(*given, '"', '"'), '\'', '\'');
  std::optional<int64_t> port;
  if (const size_t colon = host.rfind(':');
      colon != host.npos && (host.find(':') == colon || host.substr(0, colon).ends_with(']'))) {
    port = parse_integer(host.substr(colon + 1));
    if (port) host = host.substr(0, colon);
  }
  const std::string bare(strip(host, '[', ']'));
  if (const std::string problem = why_not_a_host(bare); !problem.empty()) {
    throw InvalidArgument("MASTER_ADDR must name rank 0's host, and ", quote(*given),
                          " cannot: ", problem);
  }
  return MasterAddr{bare, port};
}

}  // namespace

Launcher::Launcher() {
  const auto* found = std::ranges::find_if(kLaunchers, is_set);
  variables_ = found == kLaunchers.end() ? &kTorchrun : *found;
}

std::optional<int64_t> Launcher::rank() const { return integer_variable(variables_->rank); }

std::optional<int64_t> Launcher::size() const {
  return integer_variable(size_in_force(*variables_));
}

std::optional<int64_t> Launcher::local_rank() const {
  return integer_variable(variables_->local_rank);
}

std::optional<int64_t> Launcher::local_size() const {
  return variables_ == &kSlurm ? slurm_tasks_on_this_node()
                               : integer_variable(variables_->local_size);
}

void Launcher::check_ranks_exist() const {
  if (variables_ == &kSlurm && is_outside_slurm_step() && size() > 1) {
    throw InvalidArgument(kSlurm.size, " is ", *size(),
                          ", but this is the only process that sbatch or salloc starts; put srun "
                          "before the command, which starts the tasks");
  }
  for (const LauncherVariables* other : kLaunchers) {
    if (other == variables_ || !is_set(other)) continue;
    // An MPI starts its helpers with srun, and leaves their variables to its ranks.
    if (other == &kSlurm && (variables_ != &kTorchrun || is_outside_slurm_step())) continue;
    const auto other_size = number_in(size_in_force(*other));
    if (other_size <= 1 || (number_in(other->rank) == rank() && other_size == size())) continue;
    if (is_nested(*variables_, *other)) continue;
    throw InvalidArgument("the environment has ", spell_out(*variables_), ", but ", other->launcher,
                          " started this process with ", spell_out(*other), "; unset ",
                          variables_->rank, " and ", variables_->size,
                          ", or pass rank and world_size");
  }
}

std::optional<bool> Launcher::spans_hosts(int64_t size) const {
  if (const auto here = local_size()) return *here < size;
  // Batch scripts often make RANK and WORLD_SIZE of Slurm's variables.
  const auto nodes = integer_variable("SLURM_STEP_NUM_NODES");
  return nodes > 1 ? std::optional(true) : std::nullopt;
}

std::optional<std::string> Launcher::master_addr() const {
  if (const auto address = read_master_addr()) return address->host;
  if (variables_ != &kTorchrun && size() && size() == local_size()) return "127.0.0.1";
  return variables_ == &kSlurm ? slurm_first_node() : std::nullopt;
}

std::optional<int64_t> Launcher::master_port() const {
  const auto given = integer_variable("MASTER_PORT");
  const auto in_address = read_master_addr().value_or(MasterAddr()).port;
  if (given && in_address && given != in_address)
    throw InvalidArgument("MASTER_ADDR ends in the port ", *in_address, ", but MASTER_PORT is ",
                          *given);
  if (const auto port = given ? given : in_address) {
    if (*port >= 1 && *port <= UINT16_MAX) return port;
    throw InvalidArgument(given ? "MASTER_PORT" : "the port in MASTER_ADDR",
                          " must be from 1 to 65535, not ", *port);
  }
  if (variables_ == &kTorchrun) return std::nullopt;
  // Below the range from which the kernel hands out ports.
  return 20000 + digest(variables_->job_id()) % 9000;
}

bool Launcher::serves_store() const {
  return lowercase(environment("TORCHELASTIC_USE_AGENT_STORE").value_or("")) == "true";
}

std::string find_job_name(int64_t size) {
  if (const auto chosen = environment("DIST_C10D_JOB")) {
    if (chosen->size() <= kMaxNameBytes) return *chosen;
    throw InvalidArgument("DIST_C10D_JOB may have at most ", kMaxNameBytes, " bytes");
  }
  for (const LauncherVariables* names : kLaunchers) {
    if (!is_set(names) || number_in(size_in_force(*names)) != size) continue;
    if (names == &kSlurm && is_outside_slurm_step()) continue;
    if (const std::string id = names->job_id(); !id.empty())
      return concat(names->launcher, " ", id.substr(0, kMaxNameBytes));
    // As in `srun torchrun`, another launcher may have started one agent on each host.
    if (names == &kTorchrun) size = number_in("GROUP_WORLD_SIZE").value_or(size);
  }
  return "";
}

}  // namespace dist_c10d
