/* Lets the AVX-512 kernels run on an AVX2 CPU, through SIMDe's versions of their intrinsics. */

#define FEATURES "avx2,fma,f16c"
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

/* SIMDe 0.7 lacks these. Each does to both halves what its 256-bit form does. */
#define BY_HALVES(type, low, high)                                                                             \
    ((union { __typeof__(low) halves[2]; type whole; }){{low, high}}.whole)
#undef _mm512_cvtph_ps
#undef _mm512_cvtepu16_epi32
#define WIDENED(type, op, x) BY_HALVES(type, op(_mm256_castsi256_si128(x)), op(_mm256_extracti128_si256(x, 1)))
#define _mm512_cvtph_ps(x) WIDENED(simde__m512, _mm256_cvtph_ps, x)
#define _mm512_cvtepu16_epi32(x) WIDENED(simde__m512i, _mm256_cvtepu16_epi32, x)
#undef _mm512_shuffle_ps
#define HALF(x, i) ((union { simde__m512 whole; __m256 halves[2]; }){x}.halves[i])
#define _mm512_shuffle_ps(a, b, order)                                                                         \
    BY_HALVES(simde__m512, _mm256_shuffle_ps(HALF(a, 0), HALF(b, 0), order),                                   \
              _mm256_shuffle_ps(HALF(a, 1), HALF(b, 1), order))
#define __m512i simde__m512i
#define __m512bh simde__m512bh
