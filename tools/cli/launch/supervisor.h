// The supervisor is a child of the launcher and the parent of the ranks. Being a process of its own
// lets it clean up after a launcher that was killed.
#pragma once

#include <array>
#include <chrono>

#include "cli/launch/rank.h"

namespace dist_c10d::cli {

inline constexpr std::array kForwardedSignals{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};

/// The variable that says how many times a rank has been started again.
inline constexpr const char* kRestartCount = "TORCHELASTIC_RESTART_COUNT";

/// What the launcher tells the supervisor of a signal that it got.
struct SignalNotice {
  int signal = 0;
  /// The terminal sends its signals to the ranks too, which must not get them twice.
  bool ranks_have_it = false;

  bool asks_to_stop() const { return signal != SIGUSR1 && signal != SIGUSR2; }
};

struct Job {
  std::vector<RankPlan> ranks;
  int max_restarts = 0;
  std::chrono::duration<double> grace{};
  /// The mask that the launcher was started with.
  sigset_t signal_mask{};
};

/// Runs the job until neither a rank nor any process below one is left, and returns the status of
/// the first rank that failed and was not started again. `notices` brings the launcher's signals,
/// and closes when it dies. Lines for the user go to `reports`.
int supervise(Job job, Descriptor notices, Descriptor reports);

/// A result of `waitpid` as a shell reports it.
int to_exit_status(int wait_status);

}  // namespace dist_c10d::cli
