#include "backend/cpu/reduce.h"

#include <array>
#include <bit>
#include <cstring>
#include <type_traits>

#include "backend/cpu/kernel.h"

namespace dist_c10d {
namespace {

using c10::ScalarType;

/// A narrow float, through libtorch's own conversions.
template <class T>
struct Converted {
  using Lane = float;
  static constexpr int kParts = sizeof(float) / sizeof(T);
  static constexpr size_t kLanes = kStride / sizeof(float);

  static void widen(const std::byte* from, Vector<float>* to) {
    for (size_t i = 0; i < kParts * kLanes; ++i) {
      to[i / kLanes][i % kLanes] = static_cast<float>(load<T>(from + i * sizeof(T)));
    }
  }
  static void narrow(const Vector<float>* from, std::byte* to) {
    for (size_t i = 0; i < kParts * kLanes; ++i) {
      const T element(from[i / kLanes][i % kLanes]);
      std::memcpy(to + i * sizeof(T), &element, sizeof(T));
    }
  }
};

FloatKernels choose_float_kernels() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  // VBMI2 marks the processors that no longer lower their clock for 512-bit arithmetic.
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vbmi2"))
    return kAvx512Kernels;
  // Every processor with AVX2 has F16C.
  if (__builtin_cpu_supports("avx2")) return kAvx2Kernels;
#endif
  return {kernel<Converted<c10::Half>>, kernel<BFloat16>, kernel<Plain<float>>,
          kernel<Plain<double>>};
}

const FloatKernels kFloatKernels = choose_float_kernels();

template <class Signed>
Kernel signed_kernel(ReduceOp op) {
  const bool compares = op == ReduceOp::Min || op == ReduceOp::Max;
  return compares ? kernel<Plain<Signed>> : kernel<Plain<std::make_unsigned_t<Signed>>>;
}

Kernel find_kernel(ScalarType dtype, ReduceOp op) {
  switch (dtype) {
    case ScalarType::Float:
    case ScalarType::ComplexFloat: return kFloatKernels.float32;
    case ScalarType::Double:
    case ScalarType::ComplexDouble: return kFloatKernels.float64;
    case ScalarType::Half:
    case ScalarType::ComplexHalf: return kFloatKernels.float16;
    case ScalarType::BFloat16: return kFloatKernels.bfloat16;
    case ScalarType::Float8_e4m3fn: return kernel<Converted<c10::Float8_e4m3fn>>;
    case ScalarType::Float8_e4m3fnuz: return kernel<Converted<c10::Float8_e4m3fnuz>>;
    case ScalarType::Float8_e5m2: return kernel<Converted<c10::Float8_e5m2>>;
    case ScalarType::Float8_e5m2fnuz: return kernel<Converted<c10::Float8_e5m2fnuz>>;
    case ScalarType::Float8_e8m0fnu: return kernel<Converted<c10::Float8_e8m0fnu>>;
    case ScalarType::Bool:
    case ScalarType::Byte: return kernel<Plain<uint8_t>>;
    case ScalarType::UInt16: return kernel<Plain<uint16_t>>;
    case ScalarType::UInt32: return kernel<Plain<uint32_t>>;
    case ScalarType::UInt64: return kernel<Plain<uint64_t>>;
    case ScalarType::Char: return signed_kernel<int8_t>(op);
    case ScalarType::Short: return signed_kernel<int16_t>(op);
    case ScalarType::Int: return signed_kernel<int32_t>(op);
    case ScalarType::Long: return signed_kernel<int64_t>(op);
    default: return nullptr;
  }
}

template <class T>
void divide_as(Bytes values, int divisor) {
  for (std::byte* at = values.data(); at != std::to_address(values.end()); at += sizeof(T)) {
    const auto quotient = static_cast<T>(load<T>(at) / divisor);
    std::memcpy(at, &quotient, sizeof(T));
  }
}

/// Takes no float narrower than float32.
void divide(Bytes values, ScalarType dtype, int divisor) {
  constexpr std::array kSigned{divide_as<int8_t>, divide_as<int16_t>, divide_as<int32_t>,
                               divide_as<int64_t>};
  constexpr std::array kUnsigned{divide_as<uint8_t>, divide_as<uint16_t>, divide_as<uint32_t>,
                                 divide_as<uint64_t>};
  dtype = c10::toRealValueType(dtype);
  if (dtype == ScalarType::Float) return divide_as<float>(values, divisor);
  if (dtype == ScalarType::Double) return divide_as<double>(values, divisor);
  const auto& by_width = c10::isSignedType(dtype) ? kSigned : kUnsigned;
  by_width.at(std::countr_zero(c10::elementSize(dtype)))(values, divisor);
}

void average_integers(std::span<const std::byte* const> operands, Bytes result, ScalarType dtype) {
  reduce_in_order(operands, result, dtype, ReduceOp::Sum);
  divide(result, dtype, static_cast<int>(operands.size()));
}

/// Between a narrow float and float32. Unlike a kernel's vectors, these keep the elements in order,
/// since they pass between processors of different kinds.
struct Conversion {
  size_t ratio;
  void (*widen)(ConstBytes from, std::byte* to);
  void (*narrow)(ConstBytes from, std::byte* to);
};

template <class To, class From>
void convert(ConstBytes from, std::byte* to) {
  for (size_t i = 0; i < from.size() / sizeof(From); ++i) {
    const auto element = static_cast<To>(load<From>(from.data() + i * sizeof(From)));
    std::memcpy(to + i * sizeof(To), &element, sizeof(To));
  }
}

/// Rounds as the kernels do, which unlike libtorch keep the sign of a NaN.
struct RoundedBFloat16 {
  explicit RoundedBFloat16(float value)
      : bits(to_nearest_even(std::bit_cast<uint32_t>(value)) >> 16) {}
  uint16_t bits;
};

template <class T, class Rounded = T>
constexpr Conversion kConversion{sizeof(float) / sizeof(T), convert<float, T>,
                                 convert<Rounded, float>};

/// Null if the dtype accumulates in itself.
const Conversion* find_conversion(ScalarType dtype) {
  switch (c10::toRealValueType(dtype)) {
    case ScalarType::Half: return &kConversion<c10::Half>;
    case ScalarType::BFloat16: return &kConversion<c10::BFloat16, RoundedBFloat16>;
    case ScalarType::Float8_e4m3fn: return &kConversion<c10::Float8_e4m3fn>;
    case ScalarType::Float8_e4m3fnuz: return &kConversion<c10::Float8_e4m3fnuz>;
    case ScalarType::Float8_e5m2: return &kConversion<c10::Float8_e5m2>;
    case ScalarType::Float8_e5m2fnuz: return &kConversion<c10::Float8_e5m2fnuz>;
    case ScalarType::Float8_e8m0fnu: return &kConversion<c10::Float8_e8m0fnu>;
    default: return nullptr;
  }
}

}  // namespace

bool is_defined(ReduceOp op, ScalarType dtype) {
  if (find_kernel(dtype, op) == nullptr) return false;
  if (c10::isComplexType(dtype)) return op == ReduceOp::Sum || op == ReduceOp::Avg;
  return c10::isFloatingType(dtype) ? op <= ReduceOp::Max
                                    : op != ReduceOp::Avg && op <= ReduceOp::BitXor;
}

void reduce_in_order(std::span<const std::byte* const> operands, Bytes result, ScalarType dtype,
                     ReduceOp op) {
  if (is_integer_average(op, dtype)) [[unlikely]]
    return average_integers(operands, result, dtype);
  // The other ops keep to 0 and 1 as they are.
  if (dtype == ScalarType::Bool && op == ReduceOp::Sum) op = ReduceOp::BitOr;
  find_kernel(dtype, op)({operands.data(), operands.size(), result.data(), result.size(), op});
}

size_t partial_size(size_t term_size, ScalarType dtype) {
  const Conversion* conversion = find_conversion(dtype);
  return conversion ? term_size * conversion->ratio : term_size;
}

void accumulate(Bytes partial, ConstBytes term, bool is_first, ScalarType dtype, ReduceOp op) {
  const Conversion* conversion = find_conversion(dtype);
  if (is_first) return (conversion ? conversion->widen : copy_bytes)(term, partial.data());
  if (op == ReduceOp::Avg) op = ReduceOp::Sum;
  using Pair = std::array<const std::byte*, 2>;
  if (!conversion) return reduce_in_order(Pair{partial.data(), term.data()}, partial, dtype, op);

  std::array<std::byte, 4096> wide;
  for (size_t at = 0; at < partial.size(); at += wide.size()) {
    const Bytes part = clip(partial, at, wide.size());
    conversion->widen(term.subspan(at / conversion->ratio, part.size() / conversion->ratio),
                      wide.data());
    reduce_in_order(Pair{part.data(), wide.data()}, part, ScalarType::Float, op);
  }
}

void conclude(Bytes partial, Bytes result, int count, ScalarType dtype, ReduceOp op) {
  const Conversion* conversion = find_conversion(dtype);
  if (op == ReduceOp::Avg) divide(partial, conversion ? ScalarType::Float : dtype, count);
  (conversion ? conversion->narrow : copy_bytes)(partial, result.data());
}

}  // namespace dist_c10d
