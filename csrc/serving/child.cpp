#include "serving/child.h"

#include <c10/util/ScopeExit.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>

#include "base/process.h"
#include "common/programs.h"
#include "dist_c10d/errors.h"

namespace dist_c10d {

Child::Child(std::vector<std::string> command, std::vector<std::string> variables) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0)
    throw Unavailable(system_error_text("cannot make a pipe"));
  const Descriptor reader(ends[0]);
  input_ = Descriptor(ends[1]);
  // Of two with one name, the first counts.
  for (char** variable = environ; *variable != nullptr; ++variable)
    variables.emplace_back(*variable);

  posix_spawn_file_actions_t files;
  posix_spawnattr_t attributes;
  posix_spawn_file_actions_init(&files);
  posix_spawnattr_init(&attributes);
  const auto release = c10::make_scope_exit([&] {
    posix_spawn_file_actions_destroy(&files);
    posix_spawnattr_destroy(&attributes);
  });
  posix_spawn_file_actions_adddup2(&files, reader.get(), STDIN_FILENO);
  // No signal is blocked, and Ctrl-C is the program's own affair.
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETPGROUP);
  errno = posix_spawn(&pid_, command[0].c_str(), &files, &attributes, pointers_to(command).data(),
                      pointers_to(variables).data());
  if (errno != 0) throw Unavailable(system_error_text("cannot start " + quote(command[0])));
}

Child::~Child() {
  if (ending()) return;
  kill(pid_, SIGKILL);
  while (waitpid(pid_, nullptr, 0) < 0 && errno == EINTR) {
  }
}

const std::optional<std::string>& Child::ending() {
  int status = 0;
  const pid_t found = ending_ ? 0 : waitpid(pid_, &status, WNOHANG);
  if (found < 0) ending_ = "ended";  // The program collects its children itself.
  if (found > 0) ending_ = describe_end(status);
  return ending_;
}

}  // namespace dist_c10d
