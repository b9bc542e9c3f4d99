// dist-c10d info
#include <iomanip>
#include <iostream>

#include "cli/command_line.h"
#include "dist_c10d/network.h"
#include "dist_c10d/setup.h"

namespace dist_c10d::cli {
namespace {

constexpr const char* kDescription = R"(usage: dist-c10d info

Shows the versions, for each backend that it can run here or why not, the network that "auto"
would use between hosts, and how UCX would be set up.)";

int info(const Arguments& arguments) {
  refuse_operands(parse_operands(kDescription, arguments));
  std::cout << "dist_c10d " << version() << "\nlibtorch  " << torch_version() << "\n\n";
  std::cout << "auto, between hosts: " << describe_network() << "\n\n";
  if (const std::string ucx = describe_ucx_settings(); !ucx.empty()) std::cout << ucx << '\n';
  std::cout << "backends:\n";
  for (const auto& [name, obstacle] : probe_backends()) {
    std::cout << "  " << std::left << std::setw(10) << name
              << (obstacle.empty() ? "available" : "unavailable: " + obstacle) << '\n';
  }
  return 0;
}

}  // namespace
}  // namespace dist_c10d::cli

int main(int argc, char** argv) {
  namespace cli = dist_c10d::cli;
  return cli::run_command("dist-c10d info", {argv + 1, argv + argc}, cli::info);
}
