#include "cli/status.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <chrono>
#include <fstream>
#include <iostream>
#include <set>
#include <sstream>

#include "cli/launch/descriptor.h"
#include "cli/options.h"
#include "common/programs.h"

namespace dist_c10d::cli {
namespace {

using Clock = std::chrono::steady_clock;

constexpr const char* kStatusDescription = R"(usage: dist-c10d status [PID...]

Shows the groups of your processes on this host, or of those named: each rank's last
call, and whom it is waiting for. Ranks on other hosts are asked through the job.)";

/// A process itself waits a second for its peers.
constexpr std::chrono::seconds kPatience{3};

struct Process {
  int pid = 0;
  std::string socket_name;

  auto operator<=>(const Process&) const = default;
};

std::set<int> parse_pids(const Arguments& arguments) {
  std::set<int> pids;
  for (const std::string& text : parse_operands(kStatusDescription, arguments)) {
    int pid = 0;
    if (!CLI::detail::lexical_cast(as_decimal(text), pid) || pid < 1)
      throw UsageError('"' + text + "\" is not a process id");
    pids.insert(pid);
  }
  return pids;
}

std::set<Process> find_processes(const std::set<int>& wanted) {
  const std::string prefix = " @" + status_socket_prefix();
  std::set<Process> found;
  std::ifstream sockets("/proc/net/unix");
  for (std::string line; std::getline(sockets, line);) {
    const size_t at = line.find(prefix);
    int pid = 0;
    if (at == std::string::npos || !(std::istringstream(line.substr(at + prefix.size())) >> pid))
      continue;
    if (wanted.empty() || wanted.contains(pid)) found.insert({pid, line.substr(at + 2)});
  }
  return found;
}

/// Empty if the process has gone, or if another user has taken the name.
Descriptor connect_to(const Process& process) {
  Descriptor socket(
      checked(::socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0), "cannot open a socket"));
  sockaddr_un address{.sun_family = AF_UNIX};
  const size_t length = process.socket_name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  ucred peer{};
  socklen_t peer_size = sizeof peer;
  const bool is_ours =
      ::connect(socket.get(), reinterpret_cast<sockaddr*>(&address),
                offsetof(sockaddr_un, sun_path) + 1 + length) == 0 &&
      ::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &peer_size) == 0 &&
      peer.uid == ::geteuid();
  return is_ours ? std::move(socket) : Descriptor();
}

/// Empty unless a whole answer comes in time.
std::string read_answer(const Descriptor& socket, Clock::time_point limit) {
  std::string answer;
  for (pollfd readable{socket.get(), POLLIN}; socket;) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(limit - Clock::now());
    if (::poll(&readable, 1, std::max<int>(left.count(), 0)) <= 0) break;
    std::array<char, 65536> buffer;
    const ssize_t count = ::read(socket.get(), buffer.data(), buffer.size());
    if (count <= 0) break;
    answer.append(buffer.data(), count);
  }
  return answer.ends_with('\0') ? answer : "";
}

}  // namespace

int status(const Arguments& arguments) {
  const std::set<int> wanted = parse_pids(arguments);
  std::set<int> unheard = wanted;
  std::vector<std::pair<int, Descriptor>> asked;
  for (const Process& process : find_processes(wanted)) {
    asked.emplace_back(process.pid, connect_to(process));
    unheard.erase(process.pid);
  }
  if (!unheard.empty()) {
    throw std::runtime_error("you have no process " + std::to_string(*unheard.begin()) +
                             " with a live group on this host");
  }
  if (asked.empty()) throw std::runtime_error("you have no process with a live group on this host");

  const auto limit = Clock::now() + kPatience;
  std::set<std::string> shown;
  for (const auto& [pid, socket] : asked) {
    std::istringstream answer(read_answer(socket, limit));
    if (answer.view().empty()) unheard.insert(pid);
    // Every member tells of the whole group.
    for (std::string id, report; std::getline(answer, id) && std::getline(answer, report, '\0');) {
      if (shown.insert(id).second)
        std::cout << (shown.size() > 1 ? "\n" : "") << report << std::flush;
    }
  }
  for (const int pid : unheard)
    std::cerr << "dist-c10d status: process " << pid << " does not answer\n";
  return shown.empty() ? 1 : 0;
}

}  // namespace dist_c10d::cli
