#include "cli/launch/rank.h"

#include <sys/prctl.h>

#include <filesystem>
#include <fstream>
#include <iostream>
#include <sstream>

#include "cli/launch/cores.h"

namespace dist_c10d::cli {
namespace {

void redirect(int stream, const Descriptor& to) {
  if (to) checked(::dup2(to.get(), stream), "cannot redirect a stream");
}

[[noreturn]] void become_rank(const RankPlan& plan, const sigset_t& signal_mask) {
  try {
    if (!plan.reads_input) redirect(STDIN_FILENO, Descriptor(::open("/dev/null", O_RDONLY)));
    redirect(STDOUT_FILENO, plan.output);
    redirect(STDERR_FILENO, plan.error);
    for (const auto& [name, value] : plan.variables) ::setenv(name.c_str(), value.c_str(), 1);
    pin_to(plan.cpus);
    ::sigprocmask(SIG_SETMASK, &signal_mask, nullptr);
    exec_program(plan.command);
  } catch (const std::system_error& error) {
    std::cerr << std::string(error.what()) + '\n';
    ::_exit(error.code() == std::errc::no_such_file_or_directory ? 127 : 126);
  }
}

/// Every process, keyed by its parent.
std::multimap<pid_t, pid_t> read_process_tree() {
  std::multimap<pid_t, pid_t> children;
  for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
    if (!std::isdigit(entry.path().filename().native().front())) continue;
    // "pid (name) state parent ...", where the name may hold any character.
    std::string stat;
    if (!std::getline(std::ifstream(entry.path() / "stat"), stat, '\0')) continue;
    char state = 0;
    pid_t parent = 0;
    if (std::istringstream(stat.substr(stat.rfind(')') + 1)) >> state >> parent) {
      children.emplace(parent, std::stoi(stat));
    }
  }
  return children;
}

}  // namespace

pid_t start_rank(const RankPlan& plan, pid_t process_group, const sigset_t& signal_mask) {
  const pid_t parent = ::getpid();
  const pid_t child = checked(::fork(), "cannot start a rank");
  if (child != 0) return child;
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (::getppid() != parent) ::_exit(1);  // It died before the request was made.
  if (::getpgrp() != process_group) ::setpgid(0, process_group);
  become_rank(plan, signal_mask);
}

void signal_descendants(int signal) {
  auto children = read_process_tree();
  std::vector<pid_t> parents{::getpid()};
  while (!parents.empty()) {
    const pid_t parent = parents.back();
    parents.pop_back();
    while (const auto child = children.extract(parent)) {
      ::kill(child.mapped(), signal);
      parents.push_back(child.mapped());
    }
  }
}

}  // namespace dist_c10d::cli
