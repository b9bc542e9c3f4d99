#include <immintrin.h>

#include "backend/cpu/kernel.h"

namespace dist_c10d {
namespace {

struct Float16 {
  using Lane = float;
  static constexpr int kParts = 2;

  static void widen(const std::byte* from, Vector<float>* to) {
    to[0] = _mm256_cvtph_ps(load<__m128i>(from));
    to[1] = _mm256_cvtph_ps(load<__m128i>(from + sizeof(__m128i)));
  }
  static void narrow(const Vector<float>* from, std::byte* to) {
    auto* halves = reinterpret_cast<__m128i_u*>(to);
    _mm_storeu_si128(halves, _mm256_cvtps_ph(from[0], _MM_FROUND_TO_NEAREST_INT));
    _mm_storeu_si128(halves + 1, _mm256_cvtps_ph(from[1], _MM_FROUND_TO_NEAREST_INT));
  }
};

}  // namespace

const FloatKernels kAvx2Kernels = {kernel<Float16>, kernel<BFloat16>, kernel<Plain<float>>,
                                   kernel<Plain<double>>};

}  // namespace dist_c10d
