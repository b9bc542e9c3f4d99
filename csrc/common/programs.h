// How one process starts, finds and reports on another.
#pragma once

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <string>
#include <vector>

namespace dist_c10d {

/// As `exec` takes them, with a null pointer at the end.
inline std::vector<char*> pointers_to(std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1);
  std::ranges::transform(words, pointers.begin(), [](std::string& word) { return word.data(); });
  return pointers;
}

/// Such as "exited with status 1".
inline std::string describe_end(int wait_status) {
  if (WIFEXITED(wait_status))
    return "exited with status " + std::to_string(WEXITSTATUS(wait_status));
  const int signal = WTERMSIG(wait_status);
  return "was ended by signal " + std::to_string(signal) + " (" + ::strsignal(signal) + ")";
}

/// A process answers `dist-c10d status` on an abstract socket whose name is this, then its pid.
inline std::string status_socket_prefix() {
  return "dist_c10d.status." + std::to_string(::geteuid()) + '.';
}

}  // namespace dist_c10d
