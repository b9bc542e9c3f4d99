#include "cli/command_line.h"

#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <iomanip>
#include <iostream>
#include <optional>
#include <system_error>

namespace dist_c10d::cli {
namespace {

void print_help(const std::string& description, const std::vector<Option>& options) {
  std::cout << description << "\n\noptions:\n" << std::left;
  for (const Option& option : options) {
    const std::string letter = option.letter ? std::string{'-', option.letter, ','} : "";
    std::cout << "  " << std::setw(4) << letter << std::setw(21)
              << "--" + option.name + " " + option.value << option.help << '\n';
  }
}

/// Splits "--name=value" and "-nvalue" in two.
std::pair<std::string, std::optional<std::string>> split_option(const std::string& argument) {
  const bool is_long = argument.starts_with("--");
  const size_t end = is_long ? argument.find('=') : 2;
  if (end >= argument.size()) return {argument, std::nullopt};
  return {argument.substr(0, end), argument.substr(is_long ? end + 1 : end)};
}

const Option& find_option(const std::vector<Option>& options, const std::string& flag) {
  const auto found = std::ranges::find_if(options, [&](const Option& option) {
    return flag == "--" + option.name || flag == std::string{'-', option.letter};
  });
  if (found == options.end()) throw UsageError("unknown option " + flag);
  return *found;
}

template <class Number>
std::optional<Number> parse_between(const std::string& text, Number least, Number most) {
  Number number{};
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, number);
  if (error == std::errc() && stop == end && number >= least && number <= most) return number;
  return std::nullopt;
}

}  // namespace

Arguments parse_options(const Arguments& arguments, const std::string& description,
                        const std::vector<Option>& options) {
  std::vector<Option> known = options;
  known.push_back({"help", 'h', "", "show this text", [&](const std::string&) {
                     print_help(description, known);
                     std::exit(0);
                   }});

  auto next = arguments.begin();
  while (next != arguments.end() && next->size() > 1 && next->front() == '-') {
    auto [flag, value] = split_option(*next++);
    if (flag == "--") break;
    const Option& option = find_option(known, flag);
    if (option.value.empty()) {
      if (value) throw UsageError(flag + " takes no value");
    } else if (!value) {
      if (next == arguments.end()) throw UsageError(flag + " needs a value");
      value = *next++;
    }
    try {
      option.apply(value.value_or(""));
    } catch (const UsageError& error) {
      throw UsageError(flag + ": " + error.what());
    }
  }
  return {next, arguments.end()};
}

void expect_no_more(const Arguments& arguments) {
  if (!arguments.empty()) throw UsageError("unexpected argument \"" + arguments.front() + '"');
}

int64_t parse_integer(const std::string& text, int64_t least, int64_t most) {
  if (const auto number = parse_between(text, least, most)) return *number;
  throw UsageError("expected a whole number from " + std::to_string(least) + " to " +
                   std::to_string(most) + ", not \"" + text + '"');
}

double parse_seconds(const std::string& text) {
  if (const auto seconds = parse_between(text, 0.0, 86400.0)) return *seconds;
  throw UsageError("expected seconds, from 0 to 86400, not \"" + text + '"');
}

std::vector<char*> to_argv(const Arguments& arguments) {
  std::vector<char*> argv;
  argv.reserve(arguments.size() + 1);
  for (const std::string& argument : arguments) argv.push_back(const_cast<char*>(argument.c_str()));
  argv.push_back(nullptr);
  return argv;
}

void exec_sibling(const std::string& program, Arguments arguments) {
  const auto path = std::filesystem::read_symlink("/proc/self/exe").replace_filename(program);
  arguments.insert(arguments.begin(), path);
  ::execv(path.c_str(), to_argv(arguments).data());
  throw std::system_error(errno, std::generic_category(), "cannot run " + path.string());
}

int run_command(const std::string& name, std::span<char*> arguments,
                int (*command)(const Arguments&)) {
  try {
    return command({arguments.begin(), arguments.end()});
  } catch (const UsageError& error) {
    std::cerr << name + ": " + error.what() + "\nTry '" + name + " --help'.\n";
    return 2;
  } catch (const std::exception& error) {
    // What libtorch's errors add after their first line is a stack trace.
    const std::string message = error.what();
    std::cerr << name + ": " + message.substr(0, message.find("\nException raised from")) + '\n';
    return 1;
  }
}

}  // namespace dist_c10d::cli
