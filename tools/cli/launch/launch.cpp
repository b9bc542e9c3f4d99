#include "cli/launch/launch.h"

#include <arpa/inet.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <filesystem>

#include "cli/launch/cores.h"
#include "cli/launch/settings.h"
#include "cli/launch/streams.h"
#include "cli/launch/supervisor.h"

namespace dist_c10d::cli {
namespace {

constexpr int kTorchrunPort = 29500;

int find_free_port() {
  constexpr const char* kPurpose = "cannot find a free loopback port";
  const Descriptor probe(checked(::socket(AF_INET, SOCK_STREAM, 0), kPurpose));
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t length = sizeof address;
  checked(::bind(probe.get(), reinterpret_cast<sockaddr*>(&address), length), kPurpose);
  checked(::getsockname(probe.get(), reinterpret_cast<sockaddr*>(&address), &length), kPurpose);
  return ntohs(address.sin_port);
}

int choose_port(const LaunchSettings& settings) {
  if (settings.port != 0) return settings.port;
  return settings.nodes == 1 ? find_free_port() : kTorchrunPort;
}

std::string choose_run_id(const LaunchSettings& settings) {
  if (!settings.run_id.empty()) return settings.run_id;
  return settings.nodes == 1 ? "dist-c10d-" + std::to_string(::getpid()) : "none";
}

std::map<std::string, std::string> torchrun_variables(const LaunchSettings& settings, int rank,
                                                      int port) {
  const std::string position = std::to_string(rank);
  const std::string count = std::to_string(settings.nodes * settings.ranks);
  return {
      {"RANK", position},
      {"LOCAL_RANK", std::to_string(rank % settings.ranks)},
      {"ROLE_RANK", position},
      {"WORLD_SIZE", count},
      {"LOCAL_WORLD_SIZE", std::to_string(settings.ranks)},
      {"ROLE_WORLD_SIZE", count},
      {"GROUP_RANK", std::to_string(settings.node_rank)},
      {"GROUP_WORLD_SIZE", std::to_string(settings.nodes)},
      {"ROLE_NAME", settings.role},
      {"MASTER_ADDR", settings.master},
      {"MASTER_PORT", std::to_string(port)},
      {"TORCHELASTIC_RUN_ID", choose_run_id(settings)},
      {kRestartCount, "0"},
      {"TORCHELASTIC_MAX_RESTARTS", std::to_string(settings.max_restarts)},
      // There is no agent: rank 0 serves the store.
      {"TORCHELASTIC_USE_AGENT_STORE", "False"},
  };
}

/// For a host that neither links the library nor creates groups.
std::map<std::string, std::string> preloading_variables() {
  const auto commands = std::filesystem::read_symlink("/proc/self/exe").parent_path();
  const std::string library = commands.parent_path() / "lib/libdist_c10d.so";
  if (library.find_first_of(" :") != library.npos)
    throw UsageError("--preload cannot name " + library + ", since LD_PRELOAD splits it");
  const char* others = std::getenv("LD_PRELOAD");
  return {{"LD_PRELOAD", others ? others + (':' + library) : library},
          {"DIST_C10D_AUTO_INIT", "1"}};
}

void assign_cores(std::vector<RankPlan>& plans) {
  const char* chosen = std::getenv("OMP_NUM_THREADS");
  const long chosen_threads = chosen ? std::strtol(chosen, nullptr, 10) : 0;
  const std::vector<CoreShare> shares = divide_cores(static_cast<int>(plans.size()));
  for (size_t rank = 0; rank < plans.size(); ++rank) {
    const CoreShare& share = shares[rank];
    if (chosen_threads <= 0)
      plans[rank].variables["OMP_NUM_THREADS"] = std::to_string(share.threads);
    // The first share is the smallest.
    if (chosen_threads <= std::ssize(shares.front().cpus)) plans[rank].cpus = share.cpus;
  }
}

std::vector<RankPlan> plan_ranks(const LaunchSettings& settings, Streams& streams) {
  const int port = choose_port(settings);
  std::vector<RankPlan> plans(settings.ranks);
  for (int rank = settings.node_rank * settings.ranks; RankPlan& plan : plans) {
    plan.rank = rank++;
    plan.command = settings.command;
    plan.variables = torchrun_variables(settings, plan.rank, port);
    if (settings.preload) plan.variables.merge(preloading_variables());
    plan.reads_input = plan.rank == 0;
    if (settings.label) {
      const std::string label = '[' + std::to_string(plan.rank) + "] ";
      plan.output = streams.pipe_to_output(label);
      plan.error = streams.pipe_to_error(label);
      // Python holds its output back when that goes to a pipe.
      if (!std::getenv("PYTHONUNBUFFERED")) plan.variables["PYTHONUNBUFFERED"] = "1";
    }
  }
  if (settings.divide_cores) assign_cores(plans);
  return plans;
}

/// Returns the mask that held before.
sigset_t block_forwarded_signals() {
  sigset_t forwarded;
  sigset_t before;
  ::sigemptyset(&forwarded);
  for (const int signal : kForwardedSignals) ::sigaddset(&forwarded, signal);
  ::sigprocmask(SIG_BLOCK, &forwarded, &before);
  return before;
}

/// The last signal that asked the job to stop, or 0.
std::atomic<int> stop_signal = 0;

void forward_signals(int notices) {
  static int destination = notices;
  struct sigaction forward{};
  forward.sa_flags = SA_SIGINFO | SA_RESTART;
  forward.sa_sigaction = [](int signal, siginfo_t* origin, void*) {
    // A hang-up comes from the kernel too, but may go to the session's leader alone.
    const SignalNotice notice{signal, origin->si_code == SI_KERNEL && signal != SIGHUP};
    if (notice.asks_to_stop()) stop_signal = signal;
    const int interrupted_errno = errno;
    [[maybe_unused]] const ssize_t written = ::write(destination, &notice, sizeof notice);
    errno = interrupted_errno;
  };
  for (const int signal : kForwardedSignals) {
    struct sigaction inherited{};
    ::sigaction(signal, nullptr, &inherited);
    if (inherited.sa_handler != SIG_IGN) ::sigaction(signal, &forward, nullptr);  // Mind nohup.
  }
}

/// Waits for a slow reader for as long as it takes, unless the job was asked to stop.
bool finish_output(Streams& streams) {
  using namespace std::chrono_literals;
  while (stop_signal == 0) {
    if (streams.finish_within(50ms)) return true;
  }
  return streams.finish_within(2s);
}

}  // namespace

int launch(const Arguments& arguments) {
  std::signal(SIGCHLD, SIG_DFL);  // If it were ignored, the kernel would discard exit statuses.
  const LaunchSettings settings = parse_launch_settings(arguments);

  Streams streams;
  Job job{.ranks = plan_ranks(settings, streams),
          .max_restarts = settings.max_restarts,
          .grace = std::chrono::duration<double>(settings.grace),
          .signal_mask = block_forwarded_signals()};
  Descriptor reports = streams.pipe_to_error("dist-c10d launch: ");
  Pipe notices;

  const pid_t supervisor = checked(::fork(), "cannot start the supervisor");
  if (supervisor == 0) {
    streams.close();
    notices.writer.close();
    ::_exit(supervise(std::move(job), std::move(notices.reader), std::move(reports)));
  }
  job.ranks.clear();
  reports.close();
  streams.start();  // Its threads inherit the mask, and so leave the signals to this one.
  forward_signals(notices.writer.get());
  ::sigprocmask(SIG_SETMASK, &job.signal_mask, nullptr);

  int wait_status = 0;
  checked(::waitpid(supervisor, &wait_status, 0), "cannot wait for the supervisor");
  const int status = to_exit_status(wait_status);
  const bool lost_output = !finish_output(streams);
  return status == 0 && lost_output ? 128 + stop_signal : status;
}

}  // namespace dist_c10d::cli
