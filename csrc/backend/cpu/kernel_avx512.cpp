#include <immintrin.h>

#include "backend/cpu/kernel.h"

namespace dist_c10d {
namespace {

struct Float16 {
  using Lane = float;
  static constexpr int kParts = 2;
  // The forms without a mask draw a false warning from g++ 12.
  static constexpr __mmask16 kAll = 0xffff;

  static void widen(const std::byte* from, Vector<float>* to) {
    to[0] = _mm512_maskz_cvtph_ps(kAll, load<__m256i>(from));
    to[1] = _mm512_maskz_cvtph_ps(kAll, load<__m256i>(from + sizeof(__m256i)));
  }
  static void narrow(const Vector<float>* from, std::byte* to) {
    auto* halves = reinterpret_cast<__m256i_u*>(to);
    _mm256_storeu_si256(halves, _mm512_maskz_cvtps_ph(kAll, from[0], _MM_FROUND_TO_NEAREST_INT));
    _mm256_storeu_si256(halves + 1,
                        _mm512_maskz_cvtps_ph(kAll, from[1], _MM_FROUND_TO_NEAREST_INT));
  }
};

}  // namespace

// The processor's own rounding to bfloat16 is of no use here: it flushes subnormals to zero.
const FloatKernels kAvx512Kernels = {kernel<Float16>, kernel<BFloat16>, kernel<Plain<float>>,
                                     kernel<Plain<double>>};

}  // namespace dist_c10d
