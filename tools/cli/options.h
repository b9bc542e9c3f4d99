#pragma once

#include <CLI/CLI.hpp>

#include "cli/command_line.h"

namespace dist_c10d::cli {

/// A transform that drops leading zeros, for which CLI11 would read a number as octal.
std::string as_decimal(const std::string& text);

/// CLI11's parser, as every command uses it: options come first, and a repeated one counts as last
/// given.
class Options : public CLI::App {
 public:
  /// `--help` prints `description`, and then the options.
  explicit Options(const std::string& description);

  /// A whole number from 1 to `most`.
  CLI::Option* add_number(const std::string& name, int& number, int most, const std::string& help);
  /// A whole number from 0.
  CLI::Option* add_count(const std::string& name, int& count, const std::string& help);
  void add_seconds(const std::string& name, double& seconds, const std::string& help);

  /// Applies the leading options, and returns the arguments after them as they were given. Exits on
  /// `--help` or `--version`, and throws `UsageError`.
  Arguments parse_leading(const Arguments& arguments);
  /// The same for a command that takes nothing but options.
  void parse_all(const Arguments& arguments);
};

}  // namespace dist_c10d::cli
