// dist-c10d. The commands that need libtorch are programs of their own, so that `launch` starts at
// once, and no OpenMP runtime has narrowed its affinity by the time it divides the cores.
#include <string_view>

#include "cli/command_line.h"
#include "cli/launch/launch.h"
#include "cli/launch/python.h"
#include "cli/status.h"

namespace dist_c10d::cli {
namespace {

constexpr const char* kDescription = R"(usage: dist-c10d COMMAND [ARGUMENTS...]

commands, each with a --help of its own:
  shard    split a transformers model into a shard set
  follow   run a rank of a shard set for a leader on another host
  launch   run a program as several ranks
  status   show where the ranks of a live job are, and whom they wait for
  info     show the versions, and which backends can run here
  inspect  show the groups that a saved model expects
  bench    measure the latency and bandwidth of the collectives)";

int dispatch(const Arguments& arguments) {
  const Arguments rest = parse_operands(kDescription, arguments, "dist-c10d " DIST_C10D_VERSION);
  const std::string commands = "shard, follow, launch, status, info, inspect or bench";
  if (rest.empty()) throw UsageError("expected a command: " + commands);
  const std::string& command = rest.front();
  if (command == "shard") {
    Arguments python{find_python(), "-m", "dist_c10d.serving.command"};
    python.insert(python.end(), rest.begin() + 1, rest.end());
    exec_program(python);
  }
  if (command != "follow" && command != "info" && command != "inspect" && command != "bench") {
    throw UsageError("unknown command \"" + command + "\"; expected " + commands);
  }
  exec_sibling("dist-c10d-" + command, {rest.begin() + 1, rest.end()});
}

}  // namespace
}  // namespace dist_c10d::cli

int main(int argc, char** argv) {
  namespace cli = dist_c10d::cli;
  if (argc > 1 && std::string_view(argv[1]) == "launch") {
    return cli::run_command("dist-c10d launch", {argv + 2, argv + argc}, cli::launch);
  }
  if (argc > 1 && std::string_view(argv[1]) == "status") {
    return cli::run_command("dist-c10d status", {argv + 2, argv + argc}, cli::status);
  }
  return cli::run_command("dist-c10d", {argv + 1, argv + argc}, cli::dispatch);
}
