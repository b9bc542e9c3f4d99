#include "cli/launch/settings.h"

#include <sched.h>

#include <algorithm>

#include "cli/launch/gpus.h"
#include "cli/launch/python.h"
#include "cli/options.h"

namespace dist_c10d::cli {
namespace {

constexpr const char* kDescription =
    R"(usage: dist-c10d launch -n N [OPTIONS] [--] COMMAND [ARGUMENTS...]
       dist-c10d launch [OPTIONS] (FILE.py | -m MODULE) [ARGUMENTS...]

Runs N copies of COMMAND on this host, with the variables that torchrun sets:
RANK, WORLD_SIZE, LOCAL_RANK, MASTER_ADDR, MASTER_PORT and so on. For a job on
several hosts, run it on each, with the same options but for --node-rank.
The options that it shares with torchrun may have underscores, or be set as
PET_NNODES and so on.

Each rank is pinned to a share of the cores that the launcher may use, and gets an
OMP_NUM_THREADS to match unless you have set one. Ranks are not pinned if their
threads outnumber the cores. Rank 0 gets the standard input. Signals are passed on.

Each line of output has one rank's text, behind its label. An unfinished line, such as a
prompt or a progress bar, is shown too. Other output waits up to a second for its end.

With --max-restarts, a rank that fails is started again while the others live on, and
can rejoin them when they call rebuild(). That ends once a rank here has finished.

Once a rank has failed for good, or a signal has asked them all to stop, the ranks have a
grace period to end by themselves. Then they get SIGTERM, and after another one SIGKILL.
Nothing that they started outlives the launcher. Its exit status is that of the first
rank to fail for good, with 128 + N for signal N. After a signal to stop, output that
nobody reads within two seconds of the ranks' end is dropped.)";

constexpr int kMostRanks = 65536;
constexpr int kHighestPort = 65535;

constexpr const char* kOutputAdvice = "it labels each line with its rank; redirect its own output";
/// torchrun's other options, each with what this launcher does in its place.
constexpr std::pair<const char*, const char*> kLacking[] = {
    {"--log-dir", kOutputAdvice},
    {"-r,--redirects", kOutputAdvice},
    {"-t,--tee", kOutputAdvice},
    {"--log-line-prefix-template", kOutputAdvice},
    {"--local-ranks-filter", kOutputAdvice},
    {"--duplicate-stdout-filters", kOutputAdvice},
    {"--duplicate-stderr-filters", kOutputAdvice},
    {"--logs-specs", kOutputAdvice},
    {"--event-log-handler", kOutputAdvice},
    {"--rdzv-conf", "the ranks meet by themselves, within their group's timeout"},
    {"--local-addr", "GLOO_SOCKET_IFNAME chooses the interface"},
    {"--monitor-interval", "it learns of a rank's end at once"},
    {"--start-method", "it runs each rank as a program of its own"},
    {"--run-path", "it runs each rank as a program of its own"},
    {"--numa-binding", "it pins the ranks unless given --no-pin"},
    {"--signals-to-handle", "it passes on every signal that asks a program to stop"},
    {"--shutdown-timeout", "see --grace"},
    {"--virtual-local-rank", "each rank sees every GPU"},
    {"--print-completion", "it has no completion for shells"},
};

/// What only serves to work out the settings.
struct Choices {
  std::string endpoint;
  std::string backend = "static";
  bool is_standalone = false;
  bool is_module = false;
  bool is_not_python = false;
};

/// Adds the spelling with underscores, which torchrun takes too.
std::string both_spellings(const std::string& names) {
  std::string other = names.substr(names.rfind("--"));
  std::replace(other.begin() + 2, other.end(), '-', '_');
  return names.ends_with(other) ? names : names + ',' + other;
}

/// A script with CRLF line ends leaves a carriage return on the last word of a line.
std::string without_return(std::string word) {
  if (word.ends_with('\r')) word.pop_back();
  return word;
}

std::string count_devices(const std::string& text) {
  const std::string kind = CLI::detail::to_lower(text);
  if (kind != "gpu" && kind != "cpu" && kind != "auto") return text;
  if (const int gpus = kind == "cpu" ? 0 : count_gpus(); gpus > 0) return std::to_string(gpus);
  if (kind == "gpu") throw UsageError("--nproc-per-node is gpu, but CUDA finds no GPU here");
  cpu_set_t cpus;
  ::sched_getaffinity(0, sizeof cpus, &cpus);
  return std::to_string(CPU_COUNT(&cpus));
}

std::string count_nodes(const std::string& text) {
  const size_t colon = text.find(':');
  if (colon == text.npos || text.substr(0, colon) == text.substr(colon + 1))
    return text.substr(0, colon);
  throw UsageError("--nnodes " + text + " is a range, but only torchrun has elastic jobs");
}

void add_torchrun_options(Options& options, LaunchSettings& settings, Choices& choices) {
  const auto label = [](CLI::Option* option, const char* text, const char* variable) {
    return option->option_text(text)->envname(std::string("PET_") + variable);
  };
  label(options.add_number(both_spellings("-n,--ranks,--nproc-per-node"), settings.ranks,
                           kMostRanks, "how many ranks to start on this host, or gpu, cpu or auto"),
        "N", "NPROC_PER_NODE")
      ->transform(count_devices);
  label(options.add_number("--nnodes", settings.nodes, kMostRanks, "how many hosts (default: 1)"),
        "N", "NNODES")
      ->transform(count_nodes);
  label(options.add_count(both_spellings("--node-rank"), settings.node_rank,
                          "which of them this is (default: 0)"),
        "N", "NODE_RANK");
  label(options.add_option(both_spellings("--master-addr"), settings.master,
                           "rank 0's host (default: 127.0.0.1)"),
        "HOST", "MASTER_ADDR");
  label(options.add_number(both_spellings("--port,--master-port"), settings.port, kHighestPort,
                           "the store's port (default: a free one; for several hosts, 29500)"),
        "PORT", "MASTER_PORT");
  label(options.add_option(both_spellings("--rdzv-endpoint"), choices.endpoint, "those two in one"),
        "HOST[:PORT]", "RDZV_ENDPOINT");
  label(options.add_option(both_spellings("--rdzv-backend"), choices.backend,
                           "static or, on one host, c10d"),
        "NAME", "RDZV_BACKEND");
  label(options.add_option(both_spellings("--rdzv-id"), settings.run_id,
                           "a name that keeps the job apart from others"),
        "NAME", "RDZV_ID");
  options.add_flag("--standalone", choices.is_standalone, "on this host alone, at a free port");
  label(options.add_count(both_spellings("--max-restarts"), settings.max_restarts,
                          "how many failed ranks to start again, in all (default: 0)"),
        "N", "MAX_RESTARTS");
  label(options.add_option("--role", settings.role, "the ranks' ROLE_NAME"), "NAME", "ROLE");
  options
      .add_flag(both_spellings("--no-python"), choices.is_not_python, "run a FILE.py as a COMMAND")
      ->excludes(
          options.add_flag("-m,--module", choices.is_module, "run a module, as python -m does"));
}

void refuse_what_is_lacking(Options& options) {
  for (const auto& [names, instead] : kLacking) {
    const std::string name = std::string(names).substr(std::string(names).rfind("--"));
    options.add_option(both_spellings(names))
        ->group("")
        ->expected(0, 1)
        ->trigger_on_parse()
        ->each([name, instead](const std::string&) {
          throw UsageError(name +
                           " is an option of torchrun's that this launcher lacks: " + instead);
        });
  }
}

void apply_endpoint(const std::string& endpoint, LaunchSettings& settings) {
  const size_t colon = endpoint.rfind(':');
  const bool has_port = colon != endpoint.npos && !endpoint.ends_with(']');
  settings.master = has_port ? endpoint.substr(0, colon) : endpoint;
  if (settings.master.starts_with('[') && settings.master.ends_with(']'))
    settings.master = settings.master.substr(1, settings.master.size() - 2);
  if (!has_port) return;
  if (!CLI::detail::lexical_cast(as_decimal(endpoint.substr(colon + 1)), settings.port) ||
      settings.port < (settings.nodes == 1 ? 0 : 1) || settings.port > kHighestPort) {
    throw UsageError("--rdzv-endpoint " + endpoint + " must end in a port from 1 to 65535");
  }
}

void choose_meeting_place(const Choices& choices, LaunchSettings& settings) {
  if (choices.is_standalone) {
    if (settings.nodes > 1)
      throw UsageError("--standalone is for one host, and --nnodes says more");
    settings.master = LaunchSettings().master;
    settings.port = 0;
    return;
  }
  if (choices.backend != "static" && (choices.backend != "c10d" || settings.nodes > 1)) {
    throw UsageError("--rdzv-backend " + choices.backend +
                     " numbers the hosts as they come, which only torchrun does; use static, and "
                     "give each host its --node-rank");
  }
  if (!choices.endpoint.empty()) apply_endpoint(choices.endpoint, settings);
  if (settings.master.empty()) throw UsageError("--master-addr is empty");
}

void choose_program(const Choices& choices, LaunchSettings& settings) {
  Arguments& command = settings.command;
  if (command.empty()) throw UsageError("expected a command to run");
  if (const char* home = std::getenv("HOME"); home && command.front().starts_with("~/"))
    command.front().replace(0, 1, home);
  if (!choices.is_module && (choices.is_not_python || !needs_python(command.front()))) return;
  if (choices.is_module) command.insert(command.begin(), "-m");
  command.insert(command.begin(), {find_python(), "-u"});
}

}  // namespace

LaunchSettings parse_launch_settings(const Arguments& arguments) {
  LaunchSettings settings;
  Choices choices;
  Options options(kDescription);
  add_torchrun_options(options, settings, choices);
  refuse_what_is_lacking(options);
  options.add_seconds("--grace", settings.grace, "the grace period (default: 3)");
  options.add_flag_callback(
      "--no-pin", [&] { settings.divide_cores = false; },
      "leave the CPU affinity and OMP_NUM_THREADS alone");
  options.add_flag_callback(
      "--no-label", [&] { settings.label = false; },
      "let the ranks write directly, without \"[rank] \" before each line");
  options.add_flag(
      "--preload", settings.preload,
      "load dist_c10d into a program that only loads a model, and join at its first call");

  Arguments words = arguments;
  if (!words.empty() && words.back() == "\r") words.pop_back();
  if (!words.empty()) words.back() = without_return(words.back());
  Arguments tidy;
  // -np is mpirun's spelling.
  for (const std::string& word : words) tidy.push_back(word == "-np" ? "-n" : without_return(word));
  settings.command.assign(words.end() - std::ssize(options.parse_leading(tidy)), words.end());

  const bool is_like_torchrun =
      choices.is_module || choices.is_not_python || choices.is_standalone ||
      (!settings.command.empty() && settings.command.front().ends_with(".py"));
  if (settings.ranks == 0 && !is_like_torchrun)
    throw UsageError("say how many ranks to start, with -n");
  settings.ranks = std::max(settings.ranks, 1);
  if (settings.node_rank >= settings.nodes) {
    throw UsageError("--node-rank must be below --nnodes, which is " +
                     std::to_string(settings.nodes));
  }
  if (settings.ranks > kMostRanks / settings.nodes)
    throw UsageError("a job has at most " + std::to_string(kMostRanks) + " ranks");
  choose_meeting_place(choices, settings);
  choose_program(choices, settings);
  return settings;
}

}  // namespace dist_c10d::cli
