// dist-c10d info
#include <iomanip>
#include <iostream>

#include "cli/command_line.h"
#include "dist_c10d/setup.h"

namespace dist_c10d::cli {
namespace {

constexpr const char* kDescription = R"(usage: dist-c10d info

Shows the versions, and for each backend that it can run here, or why not.)";

int info(const Arguments& arguments) {
  expect_no_more(parse_options(arguments, kDescription, {}));
  std::cout << "dist_c10d " << version() << "\nlibtorch  " << torch_version() << "\n\nbackends:\n";
  for (const auto& [name, obstacle] : probe_backends()) {
    std::cout << "  " << std::left << std::setw(8) << name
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
