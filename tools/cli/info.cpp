// dist-c10d info
#include <fmt/format.h>

#include "cli/options.h"
#include "dist_c10d/setup.h"

namespace dist_c10d::cli {
namespace {

constexpr const char* kDescription = R"(usage: dist-c10d info

Shows the versions, and for each backend that it can run here, or why not.)";

int info(const Arguments& arguments) {
  Options(kDescription).parse_all(arguments);
  fmt::print("dist_c10d {}\nlibtorch  {}\n\nbackends:\n", version(), torch_version());
  for (const auto& [name, obstacle] : probe_backends()) {
    fmt::print("  {:8}{}\n", name, obstacle.empty() ? "available" : "unavailable: " + obstacle);
  }
  return 0;
}

}  // namespace
}  // namespace dist_c10d::cli

int main(int argc, char** argv) {
  namespace cli = dist_c10d::cli;
  return cli::run_command("dist-c10d info", {argv + 1, argv + argc}, cli::info);
}
