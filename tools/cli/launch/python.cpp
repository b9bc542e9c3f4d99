#include "cli/launch/python.h"

#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>

namespace dist_c10d::cli {

bool needs_python(const std::string& program) {
  if (!program.ends_with(".py")) return false;
  if (program.find('/') == program.npos) return std::filesystem::exists(program);
  std::string first_line;
  std::getline(std::ifstream(program), first_line);
  return ::access(program.c_str(), X_OK) != 0 || !first_line.starts_with("#!") ||
         first_line.ends_with('\r');
}

std::string find_python() {
  if (const char* chosen = std::getenv("PYTHON_EXEC"); chosen && *chosen) return chosen;
  // A wheel's is PREFIX/lib/python3.N/site-packages/dist_c10d/bin/dist-c10d.
  const auto self = std::filesystem::read_symlink("/proc/self/exe");
  const auto library = self.parent_path().parent_path().parent_path().parent_path();
  const auto python = library.parent_path().parent_path() / "bin" / library.filename();
  const bool is_wheels = library.filename().string().starts_with("python");
  return is_wheels && ::access(python.c_str(), X_OK) == 0 ? python.string() : "python3";
}

}  // namespace dist_c10d::cli
