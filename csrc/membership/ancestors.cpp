#include "membership/ancestors.h"

#include <fstream>
#include <sstream>

#include "base/text.h"

namespace dist_c10d {
namespace {

std::vector<std::string> read_strings(std::ifstream file) {
  std::vector<std::string> strings;
  for (std::string item; std::getline(file, item, '\0');) strings.push_back(item);
  return strings;
}

std::string parent_of(const std::string& folder) {
  // "pid (name) state parent ...", where the name may hold any character.
  std::string stat;
  std::string state;
  std::string parent = "0";
  std::getline(std::ifstream(folder + "/stat"), stat, '\0');
  std::istringstream(stat.substr(stat.rfind(')') + 1)) >> state >> parent;
  return "/proc/" + parent;
}

}  // namespace

std::optional<std::string> Ancestor::variable(const std::string& name) const {
  for (const std::string_view assignment : variables) {
    if (!assignment.starts_with(name + '=')) continue;
    const std::string_view value = trim(assignment.substr(name.size() + 1));
    if (!value.empty()) return std::string(value);
  }
  return std::nullopt;
}

std::vector<Ancestor> read_ancestors() {
  std::vector<Ancestor> ancestors;
  for (std::string folder = "/proc/self";; folder = parent_of(folder)) {
    std::ifstream variables(folder + "/environ");
    if (!variables) return ancestors;
    ancestors.push_back(
        {read_strings(std::ifstream(folder + "/cmdline")), read_strings(std::move(variables))});
  }
}

}  // namespace dist_c10d
