#include "cli/launch/supervisor.h"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>

#include <algorithm>
#include <cstdio>

#include "common/programs.h"

namespace dist_c10d::cli {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::milliseconds;

/// A process that forks while it is being killed is found by the next sweep.
constexpr milliseconds kSweepInterval{50};

/// Blocks every signal, and returns a descriptor that tells of children that have ended.
Descriptor watch_children() {
  sigset_t signals;
  ::sigfillset(&signals);
  ::sigprocmask(SIG_SETMASK, &signals, nullptr);
  ::sigemptyset(&signals);
  ::sigaddset(&signals, SIGCHLD);
  return Descriptor(checked(::signalfd(-1, &signals, SFD_CLOEXEC), "cannot watch the ranks"));
}

class Supervisor {
 public:
  Supervisor(Job job, Descriptor notices, Descriptor reports)
      : grace_(std::chrono::ceil<milliseconds>(job.grace)),
        restarts_left_(job.max_restarts),
        signal_mask_(job.signal_mask),
        notices_(std::move(notices)),
        reports_(std::move(reports)) {
    for (RankPlan& plan : job.ranks) {
      if (phase_ == Phase::Running) start(std::move(plan));
    }
  }

  int wait() {
    while (reap_children()) {
      if (running_.empty()) advance_to(Phase::Terminating);
      if (phase_ != Phase::Running && Clock::now() >= deadline_) escalate();
      wait_for_event();
    }
    return status_;
  }

 private:
  enum class Phase : uint8_t { Running, Grace, Terminating, Killing };

  void start(RankPlan plan) {
    try {
      const pid_t pid = start_rank(plan, process_group_, signal_mask_);
      // Unless a successor may need its pipes, they end with the rank.
      if (restarts_left_ == 0) {
        plan.output.close();
        plan.error.close();
      }
      running_[pid] = std::move(plan);
    } catch (const std::system_error& error) {
      report(error.what());
      status_ = 1;
      advance_to(Phase::Killing);
    }
  }

  void restart(RankPlan plan) {
    --restarts_left_;
    std::string& count = plan.variables[kRestartCount];
    count = std::to_string(std::stoi(count) + 1);
    start(std::move(plan));
  }

  void advance_to(Phase phase) {
    if (phase <= phase_) return;
    phase_ = phase;
    deadline_ = Clock::now() + (phase == Phase::Killing ? milliseconds(0) : grace_);
    if (phase == Phase::Terminating) {
      signal_descendants(SIGTERM);
      signal_descendants(SIGCONT);  // A stopped process would not act on it.
    }
  }

  void escalate() {
    if (phase_ == Phase::Grace) {
      report("ending the ranks that still run");
      advance_to(Phase::Terminating);
    } else {
      phase_ = Phase::Killing;
      signal_descendants(SIGKILL);
      deadline_ = Clock::now() + kSweepInterval;
    }
  }

  void wait_for_event() {
    const auto left = std::chrono::ceil<milliseconds>(deadline_ - Clock::now()).count();
    const int timeout = phase_ == Phase::Running ? -1 : std::max(static_cast<int>(left), 0);
    std::array<pollfd, 2> events{{{child_ends_.get(), POLLIN}, {notices_.get(), POLLIN}}};
    ::poll(events.data(), events.size(), timeout);
    if (events[1].revents != 0) read_notice();
    if (events[0].revents != 0) read_child_end();
  }

  /// SIGCHLDs that pile up keep the first one's sender, whereas `waitpid(-1)` goes by age.
  void read_child_end() {
    signalfd_siginfo end{};
    if (::read(child_ends_.get(), &end, sizeof end) > 0) reap(static_cast<pid_t>(end.ssi_pid));
  }

  void read_notice() {
    SignalNotice notice;
    if (::read(notices_.get(), &notice, sizeof notice) <= 0) {
      notices_.close();
      advance_to(Phase::Killing);
      return;
    }
    if (!notice.ranks_have_it) {
      for (const auto& [pid, rank] : running_) ::kill(pid, notice.signal);
    }
    if (notice.asks_to_stop()) advance_to(Phase::Grace);
  }

  /// Returns whether any child is left.
  bool reap_children() {
    pid_t reaped = reap(-1);
    while (reaped > 0) reaped = reap(-1);
    return reaped == 0;
  }

  pid_t reap(pid_t which) {
    int wait_status = 0;
    const pid_t pid = ::waitpid(which, &wait_status, WNOHANG);
    const auto rank = running_.extract(pid);
    if (!rank) return pid;
    if (wait_status == 0) {
      restarts_left_ = 0;  // A replacement would wait for it in vain.
      return pid;
    }

    const bool restarts = phase_ == Phase::Running && restarts_left_ > 0;
    if (phase_ < Phase::Terminating) {
      report("rank " + std::to_string(rank.mapped().rank) + " (pid " + std::to_string(pid) + ") " +
             describe_end(wait_status) + (restarts ? "; starting it again" : ""));
    }
    if (restarts) {
      restart(std::move(rank.mapped()));
    } else {
      if (status_ == 0) status_ = to_exit_status(wait_status);
      advance_to(Phase::Grace);
    }
    return pid;
  }

  void report(const std::string& line) const { ::dprintf(reports_.get(), "%s\n", line.c_str()); }

  milliseconds grace_;
  int restarts_left_;
  sigset_t signal_mask_;
  pid_t process_group_ = ::getpgrp();
  Descriptor notices_;
  Descriptor reports_;
  Descriptor child_ends_ = watch_children();
  std::map<pid_t, RankPlan> running_;
  Phase phase_ = Phase::Running;
  Clock::time_point deadline_;
  int status_ = 0;
};

}  // namespace

int supervise(Job job, Descriptor notices, Descriptor reports) {
  // Orphans come to us instead of to init, so none can slip away by daemonising.
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);
  // Better to lose a report than to stop keeping time because nobody reads them.
  ::fcntl(reports.get(), F_SETFL, O_NONBLOCK);
  Supervisor supervisor(std::move(job), std::move(notices), std::move(reports));
  // The ranks stay in the launcher's process group, where the terminal and job control find them.
  // We leave it and its name, to outlive a SIGKILL that is aimed at either.
  ::setpgid(0, 0);
  ::prctl(PR_SET_NAME, "rank-supervisor");
  return supervisor.wait();
}

int to_exit_status(int wait_status) {
  return WIFEXITED(wait_status) ? WEXITSTATUS(wait_status) : 128 + WTERMSIG(wait_status);
}

}  // namespace dist_c10d::cli
