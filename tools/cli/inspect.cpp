// dist-c10d inspect
#include <iostream>
#include <set>

#include "cli/command_line.h"
#include "dist_c10d/saved_file.h"

namespace dist_c10d::cli {
namespace {

constexpr const char* kDescription = R"(usage: dist-c10d inspect FILE

Shows the groups that the handles in a saved model expect: a .pt, or a .pt2 that is exported or
compiled. It needs no live group. A TorchScript model is loaded to find them.)";

int run(const Arguments& arguments) {
  const Arguments files = parse_operands(kDescription, arguments);
  if (files.size() != 1) throw UsageError("expected one file");
  const std::string& path = files[0];

  const SavedFile saved = inspect(path);
  std::set<std::string> lines;
  for (const ProcessGroup& handle : saved.groups) lines.insert(to_string(handle));
  const bool is_plain = quote(path) == '"' + path + '"';
  std::cout << (is_plain ? path : quote(path)) << " is " << to_string(saved.kind) << ", and "
            << (lines.empty() ? "holds no handle\n" : "expects\n");
  for (const std::string& line : lines) std::cout << "  " << line << '\n';
  return 0;
}

}  // namespace
}  // namespace dist_c10d::cli

int main(int argc, char** argv) {
  namespace cli = dist_c10d::cli;
  return cli::run_command("dist-c10d inspect", {argv + 1, argv + argc}, cli::run);
}
