// dist-c10d inspect
#include <fmt/format.h>

#include <set>

#include "cli/options.h"
#include "dist_c10d/load.h"

namespace dist_c10d::cli {
namespace {

constexpr const char* kDescription = R"(usage: dist-c10d inspect FILE

Shows the groups that the handles in a saved model expect: a .pt, or a .pt2 that is exported or
compiled. It needs no live group. A TorchScript model is loaded to find them.)";

int run(const Arguments& arguments) {
  const Arguments files = Options(kDescription).parse_leading(arguments);
  if (files.size() != 1) throw UsageError("expected one file");
  const std::string& path = files[0];

  const SavedFile saved = inspect(path);
  std::set<std::string> lines;
  for (const ProcessGroup& handle : saved.groups) lines.insert(to_string(handle));
  const bool is_plain = quote(path) == '"' + path + '"';
  fmt::print("{} is {}, and {}\n", is_plain ? path : quote(path), to_string(saved.kind),
             lines.empty() ? "holds no handle" : "expects");
  for (const std::string& line : lines) fmt::print("  {}\n", line);
  return 0;
}

}  // namespace
}  // namespace dist_c10d::cli

int main(int argc, char** argv) {
  namespace cli = dist_c10d::cli;
  return cli::run_command("dist-c10d inspect", {argv + 1, argv + argc}, cli::run);
}
