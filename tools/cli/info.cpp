// dist-c10d info
#include <fmt/format.h>

#include "cli/options.h"
#include "dist_c10d/network.h"
#include "dist_c10d/setup.h"

namespace dist_c10d::cli {
namespace {

constexpr const char* kDescription = R"(usage: dist-c10d info

Shows the versions, for each backend that it can run here or why not, the network that "auto"
would use between hosts, and how UCX would be set up.)";

int info(const Arguments& arguments) {
  Options(kDescription).parse_all(arguments);
  fmt::print("dist_c10d {}\nlibtorch  {}\n\n", version(), torch_version());
  fmt::print("auto, between hosts: {}\n\n", describe_network());
  if (const std::string ucx = describe_ucx_settings(); !ucx.empty()) fmt::print("{}\n", ucx);
  fmt::print("backends:\n");
  for (const auto& [name, obstacle] : probe_backends()) {
    fmt::print("  {:10}{}\n", name, obstacle.empty() ? "available" : "unavailable: " + obstacle);
  }
  return 0;
}

}  // namespace
}  // namespace dist_c10d::cli

int main(int argc, char** argv) {
  namespace cli = dist_c10d::cli;
  return cli::run_command("dist-c10d info", {argv + 1, argv + argc}, cli::info);
}
