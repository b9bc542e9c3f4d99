// What every command shares: options that describe themselves, and how errors end a program.
#pragma once

#include <cstdint>
#include <functional>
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

struct Option {
  std::string name;
  char letter = 0;
  /// What the help calls its value. Empty if it takes none.
  std::string value;
  std::string help;
  std::function<void(const std::string&)> apply;
};

/// Applies the leading options and returns the arguments after them. On `--help`, prints
/// `description` and the options, and exits.
Arguments parse_options(const Arguments& arguments, const std::string& description,
                        const std::vector<Option>& options);

void expect_no_more(const Arguments& arguments);

int64_t parse_integer(const std::string& text, int64_t least, int64_t most);
double parse_seconds(const std::string& text);

/// Pointers into `arguments` and then a null one, as `exec` takes them.
std::vector<char*> to_argv(const Arguments& arguments);

/// Becomes `program`, which lies beside the running one.
[[noreturn]] void exec_sibling(const std::string& program, Arguments arguments);

/// Returns the command's status. If it throws, says why and returns 2 for bad usage, else 1.
int run_command(const std::string& name, std::span<char*> arguments,
                int (*command)(const Arguments&));

}  // namespace dist_c10d::cli
