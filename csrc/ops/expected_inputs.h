#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>
#include <vector>

namespace dist_c10d {

/// What compiled code assumes of its inputs, and does not check.
class ExpectedInputs {
 public:
  /// A sum of products of numbers and symbols.
  struct Formula {
    struct Term {
      int64_t factor = 1;
      std::vector<int> symbols;
    };
    std::vector<Term> terms;
  };
  struct Dimension {
    /// A file from 0.2.0 may not say.
    std::optional<Formula> size;
    std::optional<Formula> stride;
    int64_t least = 0;
    int64_t most = INT64_MAX;
  };
  struct Input {
    std::string name;
    at::ScalarType dtype{};
    c10::DeviceType device{};
    std::vector<Dimension> dimensions;
  };

  /// From what `dist_c10d.package` records; docs/saved-files.md has the format.
  static ExpectedInputs from_json(std::string_view text);
  /// From the source that AOTInductor leaves in a package, whose own checks are off by default.
  /// Nothing if that has none.
  static std::optional<ExpectedInputs> from_source(std::string_view source);

  /// An input that is right but for how it lies in memory, and the strides that it should have.
  struct Misplaced {
    size_t index;
    at::DimVector strides;
  };
  /// Throws `InvalidArgument` for any other fault.
  std::vector<Misplaced> check(at::TensorList inputs) const;
  [[noreturn]] void refuse(const Misplaced& misplaced, const at::Tensor& input) const;

 private:
  /// Reads text such as "5*s1*s2 + 1". Nothing if it is of another form.
  std::optional<Formula> parse(std::string_view text);
  Input read_checks(std::string_view checks, std::string_view source);

  std::vector<Input> inputs_;
  std::vector<std::string> symbols_;
};

}  // namespace dist_c10d
