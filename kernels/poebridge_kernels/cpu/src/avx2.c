/* The kernels on AVX2, FMA and F16C. */

#define LANES 8
#include "base.h"

#ifdef __x86_64__
#include <immintrin.h>
BEGIN_TARGET("avx2,fma,f16c")

enum { TALL_TOKENS = 3, INT_TOKENS = 6, STREAMS = 4, DOTS_WHOLE_BYTES = 0 };

/* A tile fills all 16 registers. Left to itself, the compiler would move its sums about, reorder the integer ones,
 * and spill some. So what touches them is written in assembly. */
INLINE floats fused(floats a, floats b, floats c) {
    __asm__("vfmadd231ps %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
    return c;
}

/* The mask stays in memory. */
INLINE words masked(words bits, const words *mask) {
    __asm__("vpand %1, %0, %0" : "+x"(bits) : "m"(*mask));
    return bits;
}

/* On Zen 3 this is a plain load, while the integer broadcast takes an arithmetic unit too. */
INLINE words broadcast(const uint32_t *word) {
    words all;
    __asm__("vbroadcastss %1, %0" : "=x"(all) : "m"(*word));
    return all;
}

INLINE floats widen_float16(const char *p) { return _mm256_cvtph_ps(_mm_loadu_si128((const void *)p)); }

INLINE floats widen_bfloat16(const char *p) {
    return (floats)((words)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)p)) << 16);
}

INLINE four_floats sum_four(floats a, floats b, floats c, floats d) {
    const floats ab = _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
    const floats cd = _mm256_unpacklo_ps(c, d) + _mm256_unpackhi_ps(c, d);
    const floats all = _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xEE);
    return _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1);
}

INLINE ints dot_shorts(ints sums, words w, words x) {
    ints terms;
    __asm__("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sums), "=&x"(terms) : "x"(w), "x"(x));
    return sums;
}

/* Each half of a lane keeps its own sum, in 16 bits. One call cannot saturate: 2 * 63 * 127 fits. */
INLINE ints dot_bytes(ints sums, words w, words x) {
    ints terms;
    __asm__("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+x"(sums), "=&x"(terms) : "x"(w), "x"(x));
    return sums;
}

INLINE ints settle_bytes(ints sums) { return (ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)); }

#define MULTIPLY_INTS multiply_ints_avx2
#define RUN run_avx2
#include "run.h"
END_TARGET
#endif
