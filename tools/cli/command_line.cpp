#include "cli/command_line.h"

#include <unistd.h>

#include <filesystem>
#include <iostream>
#include <system_error>

#include "cli/options.h"
#include "common/printable.h"
#include "common/programs.h"

namespace dist_c10d::cli {

Arguments parse_operands(const std::string& description, const Arguments& arguments,
                         const std::string& version) {
  Options options(description);
  if (!version.empty()) options.set_version_flag("--version", version, "show the version");
  return options.parse_leading(arguments);
}

void refuse_operands(const Arguments& operands) {
  if (!operands.empty()) throw UsageError("unexpected argument \"" + operands.front() + '"');
}

void exec_program(Arguments command) {
  ::execvp(command.front().c_str(), pointers_to(command).data());
  throw std::system_error(errno, std::generic_category(),
                          "cannot run " + printable(command.front()));
}

void exec_sibling(const std::string& program, Arguments arguments) {
  const auto path = std::filesystem::read_symlink("/proc/self/exe").replace_filename(program);
  arguments.insert(arguments.begin(), path);
  exec_program(std::move(arguments));
}

int run_command(const std::string& name, std::span<char*> arguments,
                int (*command)(const Arguments&)) {
  try {
    return command({arguments.begin(), arguments.end()});
  } catch (const UsageError& error) {
    std::cerr << name + ": " + printable(error.what()) + "\nTry '" + name + " --help'.\n";
    return 2;
  } catch (const std::exception& error) {
    // What libtorch's errors add after their first line is a stack trace.
    const std::string message = error.what();
    std::cerr << name + ": " + message.substr(0, message.find("\nException raised from")) + '\n';
    return 1;
  }
}

}  // namespace dist_c10d::cli
