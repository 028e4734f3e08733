// The reducers, compiled for AVX2.
#if defined(__x86_64__)

// These come first, so that nothing shared with other files is compiled for this instruction set.
#include <immintrin.h>

#include <cstring>
#include <type_traits>

#include "collectives/reduce.hpp"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,f16c,prfchw"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2,f16c,prfchw")
#endif

namespace symmem::collectives::avx2 {
constexpr std::size_t kVectorBytes = 32;
#include "collectives/reduce_kernels.inc"

namespace {

struct ConvertedFloat16 {
  using Element = float;
  using Stored = Halves;
  using Wide = Floats;
  static Wide widen(Stored stored) { return _mm256_cvtph_ps(__builtin_bit_cast(__m128i, stored)); }
  static Stored narrow(Wide wide) {
    __m128i halves = _mm256_cvtps_ph(wide, _MM_FROUND_TO_NEAREST_INT);
    halves = _mm_min_epi16(halves, _mm_set1_epi16(kPositiveNan16));
    halves = _mm_min_epu16(halves, _mm_set1_epi16(kNegativeNan16));
    return __builtin_bit_cast(Halves, halves);
  }
};

}  // namespace

Reducer find_reducer(Scalar scalar, Reduction reduction) {
  return choose_reducer<ConvertedFloat16>(scalar, reduction);
}

}  // namespace symmem::collectives::avx2

#if defined(__clang__)
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

#endif
