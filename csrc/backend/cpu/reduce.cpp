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

template <class Signed>
void divide_integers(Bytes values, bool is_signed, int64_t divisor) {
  for (std::byte* at = values.data(); at != std::to_address(values.end()); at += sizeof(Signed)) {
    const auto quotient = static_cast<Signed>(is_signed ? load<Signed>(at) / divisor
                                                        : load<std::make_unsigned_t<Signed>>(at) /
                                                              static_cast<uint64_t>(divisor));
    std::memcpy(at, &quotient, sizeof(Signed));
  }
}

void average_integers(std::span<const std::byte* const> operands, Bytes result, ScalarType dtype) {
  constexpr std::array kByWidth{divide_integers<int8_t>, divide_integers<int16_t>,
                                divide_integers<int32_t>, divide_integers<int64_t>};
  reduce_in_order(operands, result, dtype, ReduceOp::Sum);
  kByWidth.at(std::countr_zero(c10::elementSize(dtype)))(result, c10::isSignedType(dtype),
                                                         std::ssize(operands));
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

}  // namespace dist_c10d
