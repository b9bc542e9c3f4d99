// Reading what a package says of its inputs.
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "ops/expected_inputs.h"

namespace dist_c10d {
namespace {

/// What lies between `opening` and the next `closing`. Empty if there is no such place.
std::string_view between(std::string_view text, std::string_view opening,
                         std::string_view closing) {
  const size_t found = text.find(opening);
  if (found == text.npos) return {};
  text.remove_prefix(found + opening.size());
  return text.substr(0, text.find(closing));
}

/// Those of a C++ list, which may end in a comma.
std::vector<std::string_view> items_of(std::string_view list) {
  std::vector<std::string_view> items = split(list, ',');
  if (trim(items.back()).empty()) items.pop_back();
  return items;
}

/// From its name in Python, without the module.
at::ScalarType dtype_named(std::string_view name) {
  for (int number = 0; number < static_cast<int>(at::ScalarType::Undefined); ++number) {
    const auto dtype = static_cast<at::ScalarType>(number);
    if (c10::getDtypeNames(dtype).first == name) return dtype;
  }
  throw InvalidArgument("it takes an input of the unknown dtype ", quote(name));
}

}  // namespace

std::optional<ExpectedInputs::Formula> ExpectedInputs::parse(std::string_view text) {
  Formula formula;
  for (const std::string_view product : split(text, '+')) {
    Formula::Term& term = formula.terms.emplace_back();
    for (std::string_view word : split(product, '*')) {
      word = trim(word);
      if (word.starts_with('(') && word.ends_with(')')) word = word.substr(1, word.size() - 2);
      if (const auto number = parse_integer(word.substr(0, word.find('L')))) {
        term.factor *= *number;
      } else if (word.size() > 1 && parse_integer(word.substr(1))) {
        if (std::ranges::count(symbols_, word) == 0) symbols_.emplace_back(word);
        term.symbols.push_back(
            static_cast<int>(std::ranges::find(symbols_, word) - symbols_.begin()));
      } else {
        return std::nullopt;
      }
    }
    if (term.factor == 0) formula.terms.pop_back();
  }
  return formula;
}

ExpectedInputs ExpectedInputs::from_json(std::string_view text) {
  ExpectedInputs expected;
  for (const nlohmann::json& given : nlohmann::json::parse(text)) {
    Input input{quote(given.at("name").get<std::string>()),
                dtype_named(given.at("dtype").get<std::string>()),
                c10::Device(given.at("device").get<std::string>()).type()};
    for (const nlohmann::json& dimension : given.at("dimensions")) {
      input.dimensions.push_back({expected.parse(dimension.at("size").get<std::string>()),
                                  expected.parse(dimension.at("stride").get<std::string>()),
                                  dimension.value("least", int64_t{0}),
                                  dimension.value("most", int64_t{INT64_MAX})});
    }
    expected.inputs_.push_back(std::move(input));
  }
  return expected;
}

ExpectedInputs::Input ExpectedInputs::read_checks(std::string_view checks,
                                                  std::string_view source) {
  const std::string name(between(checks, "ConstantHandle ", " "));
  const auto device = parse_integer(between(checks, "_expected_device_type = ", ";"));
  Input input{std::to_string(inputs_.size()),
              dtype_named(between(checks, "= aoti_torch_dtype_", "(")),
              static_cast<c10::DeviceType>(device.value_or(0))};
  const auto dimension = [&](size_t dim) -> Dimension& {
    input.dimensions.resize(std::max(input.dimensions.size(), dim + 1));
    return input.dimensions[dim];
  };
  // Such as `if (3 != x_size[1]) {` and `if (x_size[0] > 9) {`.
  for (const std::string_view line : split(checks, '\n')) {
    const auto dim = parse_integer(between(line, "[", "]"));
    if (!trim(line).starts_with("if (") || !dim || *dim < 0 || *dim > UINT8_MAX) continue;
    if (const auto least = parse_integer(between(line, "] < ", ")"))) {
      // torch records 2 for a size that may also be 0 or 1.
      dimension(*dim).least = *least > 2 ? *least : 0;
    } else if (const auto most = parse_integer(between(line, "] > ", ")"))) {
      dimension(*dim).most = *most;
    } else {
      const bool is_stride = line.find("_stride[") != line.npos;
      (is_stride ? dimension(*dim).stride : dimension(*dim).size) =
          parse(between(line, "(", " != "));
    }
  }
  // Such as `assert_size_stride(x, {2L, s9}, {s9, 1L}`, which only some versions write.
  const std::string_view layout = between(source, "assert_size_stride(" + name + ", {", ", \"");
  const auto sizes = items_of(layout.substr(0, layout.find('}')));
  const auto strides = items_of(between(layout, "{", "}"));
  for (size_t dim = 0; sizes.size() == strides.size() && dim < sizes.size(); ++dim) {
    if (!dimension(dim).size) dimension(dim).size = parse(sizes[dim]);
    if (!dimension(dim).stride) dimension(dim).stride = parse(strides[dim]);
  }
  return input;
}

std::optional<ExpectedInputs> ExpectedInputs::from_source(std::string_view source) {
  const auto count = parse_integer(between(source, "_to_raii_handles(input_handles, ", ")"));
  if (!count) return std::nullopt;
  ExpectedInputs expected;
  for (int64_t i = 0; i < *count; ++i) {
    const std::string_view checks = between(source, concat("void check_input_", i, "("), "\n}");
    if (checks.find("= aoti_torch_dtype_") == checks.npos) return std::nullopt;
    expected.inputs_.push_back(expected.read_checks(checks, source));
  }
  return expected;
}

}  // namespace dist_c10d
