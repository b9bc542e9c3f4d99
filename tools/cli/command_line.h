// What every command shares: its arguments, and how errors end a program.
#pragma once

#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace dist_c10d::cli {

using Arguments = std::vector<std::string>;

/// The command line is wrong.
class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// For a command with no options but `--help` and, if it has one, `--version`. Returns the rest.
/// It spares a file the seconds that options.h takes to compile.
Arguments parse_operands(const std::string& description, const Arguments& arguments,
                         const std::string& version = {});
/// Throws `UsageError` if there are any.
void refuse_operands(const Arguments& operands);

/// Becomes the command's program, which is looked for on the path.
[[noreturn]] void exec_program(Arguments command);
/// Becomes `program`, which lies beside the running one.
[[noreturn]] void exec_sibling(const std::string& program, Arguments arguments);

/// Returns the command's status. If it throws, says why and returns 2 for bad usage, else 1.
int run_command(const std::string& name, std::span<char*> arguments,
                int (*command)(const Arguments&));

}  // namespace dist_c10d::cli
