#include "membership/launcher.h"

#include <algorithm>

#include "base/hash.h"
#include "base/host_name.h"
#include "base/limits.h"
#include "base/text.h"
#include "membership/ancestors.h"
#include "membership/launcher_variables.h"

namespace dist_c10d {
namespace {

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
    return c10::str(name, "=", printable(environment(name).value_or("")));
  };
  return assignment(names.rank) + " and " + assignment(names.size_in_force());
}

/// Whether `inner` was set by a program that `outer` started.
bool is_nested(const LauncherVariables& inner, const LauncherVariables& outer) {
  // The ancestor nearest to this process that lacks one set of variables shows which came last.
  for (const Ancestor& ancestor : read_ancestors()) {
    const auto has = [&](const LauncherVariables& names) {
      return ancestor.variable(names.rank) == environment(names.rank) &&
             ancestor.variable(names.size) == environment(names.size);
    };
    if (has(inner) != has(outer)) return has(outer);
    if (!has(inner)) break;
  }
  return &inner != &kTorchrun || environment("TORCHELASTIC_RUN_ID") ||
         number_in(inner.size) > number_in(outer.size_in_force());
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
  return integer_variable(variables_->size_in_force());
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
    const auto other_size = number_in(other->size_in_force());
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
    if (!is_set(names) || number_in(names->size_in_force()) != size) continue;
    if (names == &kSlurm && is_outside_slurm_step()) continue;
    if (const std::string id = names->job_id(); !id.empty())
      return c10::str(names->launcher, " ", id.substr(0, kMaxNameBytes));
    // As in `srun torchrun`, another launcher may have started one agent on each host.
    if (names == &kTorchrun) size = number_in("GROUP_WORLD_SIZE").value_or(size);
  }
  return "";
}

}  // namespace dist_c10d
