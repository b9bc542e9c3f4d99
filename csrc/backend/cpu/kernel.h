// The reduction loop, written once over a vector at a time. It is compiled for each instruction
// set, so all of it has internal linkage: the linker must not swap one set's code for another's.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "dist_c10d/types.h"

namespace dist_c10d {

struct KernelArguments {
  const std::byte* const* operands;
  size_t count;
  std::byte* result;
  size_t size;
  ReduceOp op;
};

using Kernel = void (*)(const KernelArguments&);

struct FloatKernels {
  Kernel float16, bfloat16, float32, float64;
};

// These are built for x86-64 only.
extern const FloatKernels kAvx2Kernels;    ///< Needs AVX2 and F16C.
extern const FloatKernels kAvx512Kernels;  ///< Needs AVX-512 F and BW.

namespace {

#if defined(__AVX512BW__)
inline constexpr size_t kStride = 64;
#else
inline constexpr size_t kStride = 32;
#endif

template <class T>
using Vector __attribute__((vector_size(kStride))) = T;

template <class To>
To load(const void* from) {
  To value;
  std::memcpy(&value, from, sizeof(value));
  return value;
}

// A format widens a stride of elements into `kParts` vectors of `Lane`, and narrows them back.

template <class T>
struct Plain {
  using Lane = T;
  static constexpr int kParts = 1;
  static void widen(const std::byte* from, Vector<T>* to) { *to = load<Vector<T>>(from); }
  static void narrow(const Vector<T>* from, std::byte* to) { std::memcpy(to, from, kStride); }
};

/// Rounds the top halves of float32s.
inline auto to_nearest_even(auto bits) { return bits + 0x7fff + ((bits >> 16) & 1); }

/// A bfloat16 is the top half of a float32, so the even and the odd elements widen without a
/// shuffle. Rounding needs no case for NaN: one made from such operands has no low bits to carry.
struct BFloat16 {
  using Lane = float;
  using Bits = Vector<uint32_t>;
  static constexpr int kParts = 2;

  static void widen(const std::byte* from, Vector<float>* to) {
    const auto pairs = load<Bits>(from);
    to[0] = reinterpret_cast<Vector<float>>(pairs << 16);
    to[1] = reinterpret_cast<Vector<float>>(pairs & 0xffff0000);
  }
  static void narrow(const Vector<float>* from, std::byte* to) {
    const Bits pairs = to_nearest_even(reinterpret_cast<Bits>(from[0])) >> 16 |
                       (to_nearest_even(reinterpret_cast<Bits>(from[1])) & 0xffff0000);
    std::memcpy(to, &pairs, kStride);
  }
};

/// One stride. With `kCount` known, the loop over the operands unrolls.
template <class Format, size_t kCount, class Combine, class Finish>
[[gnu::always_inline]] inline void fold_stride(auto operand, size_t count, std::byte* result,
                                               Combine combine, Finish finish) {
  Vector<typename Format::Lane> total[Format::kParts];
  Vector<typename Format::Lane> next[Format::kParts];
  Format::widen(operand(0), total);
  for (size_t i = 1; i < (kCount != 0 ? kCount : count); ++i) {
    Format::widen(operand(i), next);
    for (int part = 0; part < Format::kParts; ++part)
      total[part] = combine(total[part], next[part]);
  }
  for (auto& part : total) part = finish(part);
  Format::narrow(total, result);
}

template <class Format, class Combine, class Finish>
void fold(const KernelArguments& arguments, Combine combine, Finish finish) {
  const auto [operands, count, result, size, op] = arguments;
  const size_t whole = size - size % kStride;
  if (count == 2) {
    const std::byte* const pair[] = {operands[0], operands[1]};
    for (size_t at = 0; at < whole; at += kStride) {
      fold_stride<Format, 2>([&](size_t i) { return pair[i] + at; }, 2, result + at, combine,
                             finish);
    }
  } else {
    for (size_t at = 0; at < whole; at += kStride) {
      fold_stride<Format, 0>([all = operands, at](size_t i) { return all[i] + at; }, count,
                             result + at, combine, finish);
    }
  }
  if (whole == size) return;

  std::byte padded[kStride] = {};
  const auto tail = [&, all = operands, rest = size - whole](size_t i) {
    return static_cast<const std::byte*>(std::memcpy(padded, all[i] + whole, rest));
  };
  fold_stride<Format, 0>(tail, count, padded, combine, finish);
  std::memcpy(result + whole, padded, size - whole);
}

template <class Format>
void kernel(const KernelArguments& arguments) {
  using Lane = Format::Lane;
  const auto run = [&](auto combine) {
    fold<Format>(arguments, combine, [](auto x) { return x; });
  };
  const auto add = [](auto a, auto b) { return a + b; };
  // NOLINTBEGIN(misc-redundant-expression): a != a finds NaN.
  if (arguments.op == ReduceOp::Min)
    return run([](auto a, auto b) { return (a < b) | (a != a) ? a : b; });
  if (arguments.op == ReduceOp::Max)
    return run([](auto a, auto b) { return (a > b) | (a != a) ? a : b; });
  // NOLINTEND(misc-redundant-expression)

  // Signed integers come here only for those two: the other ops wrap, and so run as unsigned.
  if constexpr (!std::is_integral_v<Lane> || std::is_unsigned_v<Lane>) {
    if (arguments.op == ReduceOp::Sum) return run(add);
    if (arguments.op == ReduceOp::Product) return run([](auto a, auto b) { return a * b; });
  }
  if constexpr (std::is_unsigned_v<Lane>) {
    if (arguments.op == ReduceOp::BitAnd) return run([](auto a, auto b) { return a & b; });
    if (arguments.op == ReduceOp::BitOr) return run([](auto a, auto b) { return a | b; });
    run([](auto a, auto b) { return a ^ b; });
  } else if constexpr (!std::is_integral_v<Lane>) {
    fold<Format>(arguments, add,
                 [count = static_cast<Lane>(arguments.count)](auto x) { return x / count; });
  }
}

}  // namespace
}  // namespace dist_c10d
