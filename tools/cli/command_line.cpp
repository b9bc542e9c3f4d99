#include "cli/command_line.h"

#include <fmt/format.h>
#include <unistd.h>

#include <filesystem>
#include <iostream>
#include <system_error>

namespace dist_c10d::cli {

std::string printable(std::string_view text) {
  std::string shown;
  for (const char c : text) {
    const auto code = static_cast<unsigned char>(c);
    shown += code < ' ' || code == 0x7f ? fmt::format("\\u{:04x}", code) : std::string(1, c);
  }
  return shown;
}

std::vector<char*> to_argv(const Arguments& arguments) {
  std::vector<char*> argv;
  argv.reserve(arguments.size() + 1);
  for (const std::string& argument : arguments) argv.push_back(const_cast<char*>(argument.c_str()));
  argv.push_back(nullptr);
  return argv;
}

void exec_program(const Arguments& command) {
  ::execvp(command.front().c_str(), to_argv(command).data());
  throw std::system_error(errno, std::generic_category(),
                          "cannot run " + printable(command.front()));
}

void exec_sibling(const std::string& program, Arguments arguments) {
  const auto path = std::filesystem::read_symlink("/proc/self/exe").replace_filename(program);
  arguments.insert(arguments.begin(), path);
  exec_program(arguments);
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
