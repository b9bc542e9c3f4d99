#include "cli/options.h"

#include <cctype>
#include <climits>
#include <cmath>

namespace dist_c10d::cli {

std::string as_decimal(const std::string& text) {
  size_t zeros = 0;
  while (text[zeros] == '0' && std::isdigit(static_cast<unsigned char>(text[zeros + 1]))) ++zeros;
  return text.substr(zeros);
}

Options::Options(const std::string& description) {
  // A positional list would not do for a command to run: CLI11 takes "[a,b]" apart.
  prefix_command();
  option_defaults()->take_last()->disable_flag_override();
  set_help_flag("-h,--help", "show this text");
  formatter_fn([description](const CLI::App* app, const std::string&, CLI::AppFormatMode mode) {
    CLI::Formatter options;
    options.column_width(28);
    return description + '\n' + options.make_groups(app, mode);
  });
}

CLI::Option* Options::add_number(const std::string& name, int& number, int most,
                                 const std::string& help) {
  return add_option(name, number, help)->transform(as_decimal)->check(CLI::Range(1, most));
}

CLI::Option* Options::add_count(const std::string& name, int& count, const std::string& help) {
  return add_option(name, count, help)->transform(as_decimal)->check(CLI::Range(0, INT_MAX));
}

void Options::add_seconds(const std::string& name, double& seconds, const std::string& help) {
  // NaN is in every CLI::Range.
  const auto refuse_nan = [](const std::string& text) {
    return std::isnan(std::strtod(text.c_str(), nullptr)) ? text + " is not a number" : "";
  };
  add_option(name, seconds, help)
      ->option_text("SECONDS")
      ->check(CLI::Range(0.0, 86400.0))
      ->check(refuse_nan);
}

Arguments Options::parse_leading(const Arguments& arguments) {
  try {
    parse(Arguments(arguments.rbegin(), arguments.rend()));
  } catch (const CLI::Success& request) {
    std::exit(exit(request));
  } catch (const CLI::ParseError& error) {
    throw UsageError(error.what());
  }
  Arguments rest = remaining();
  if (rest.empty() || rest.front().size() < 2 || !rest.front().starts_with('-')) return rest;
  if (rest.front() != "--") throw UsageError("unknown option " + rest.front());
  return {rest.begin() + 1, rest.end()};
}

void Options::parse_all(const Arguments& arguments) { refuse_operands(parse_leading(arguments)); }

}  // namespace dist_c10d::cli
