// dist-c10d follow
#include <poll.h>
#include <unistd.h>

#include <thread>

#include "cli/options.h"
#include "dist_c10d/sharded.h"

namespace dist_c10d::cli {
namespace {

constexpr const char* kDescription = R"(usage: dist-c10d follow FOLDER [OPTIONS]

Runs one rank of the shard set in FOLDER, for a leader on another host that has called
load_sharded with an address. It ends when the leader does. If it dies, run it again,
and the leader takes it back.)";

constexpr int kMostRanks = 65535;

/// The leader holds the other end of the standard input. A negative time has no limit.
void exit_if_leader_ends_within(int milliseconds) {
  pollfd input{STDIN_FILENO, POLLIN};
  int ready = 0;
  while ((ready = ::poll(&input, 1, milliseconds)) < 0 && errno == EINTR) {
  }
  if (ready > 0) ::_exit(0);
}

int run(const Arguments& arguments) {
  ShardedOptions settings;
  int rank = -1;
  double seconds = 0;
  int64_t leaders_timeout_ms = 0;
  Options options(kDescription);
  options
      .add_option("--leader", settings.address, "the leader's address (default: DIST_C10D_LEADER)")
      ->option_text("HOST:PORT");
  options.add_number("--rank", rank, kMostRanks, "which rank to run (default: the last)")
      ->option_text("N");
  options.add_seconds("--timeout", seconds, "for joining, and for each call (default: 600)");
  options.add_option("--as-child", leaders_timeout_ms)->group("");
  const Arguments rest = options.parse_leading(arguments);
  if (rest.empty()) throw UsageError("expected a folder");
  options.parse_all({rest.begin() + 1, rest.end()});
  settings.timeout = std::chrono::ceil<Duration>(std::chrono::duration<double>(seconds));
  const bool is_child = leaders_timeout_ms != 0;
  if (is_child) settings.timeout = Duration(leaders_timeout_ms);

  // This ends it even in the middle of a long computation.
  if (is_child) std::thread(exit_if_leader_ends_within, -1).detach();
  try {
    follow(rest.front(), rank, settings);
  } catch (const std::exception&) {
    constexpr int kMoment = 200;  // The leader's own end is not worth a report.
    if (is_child) exit_if_leader_ends_within(kMoment);
    throw;
  }
  return 0;
}

}  // namespace
}  // namespace dist_c10d::cli

int main(int argc, char** argv) {
  namespace cli = dist_c10d::cli;
  return cli::run_command("dist-c10d follow", {argv + 1, argv + argc}, cli::run);
}
