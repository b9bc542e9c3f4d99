#include "cli/command_line.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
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

void exec_program(Arguments command) {
  std::vector<char*> argv(command.size() + 1);
  std::ranges::transform(command, argv.begin(), [](std::string& word) { return word.data(); });
  ::execvp(argv[0], argv.data());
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
