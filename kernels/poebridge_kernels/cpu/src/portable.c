/* The kernels in plain C, for any little-endian CPU. The compiler maps them to its 16-byte vectors. */

#define LANES 4
#include "base.h"

enum { TALL_TOKENS = 2, INT_TOKENS = 2, STREAMS = 4, DOTS_WHOLE_BYTES = 0 };

INLINE floats fused(floats a, floats b, floats c) {
#ifdef __FP_FAST_FMAF
    for (int i = 0; i < LANES; i++) c[i] = fmaf(a[i], b[i], c[i]);
    return c;
#else
    return a * b + c;
#endif
}

INLINE words widen(const char *p) {
    uint16_t narrow __attribute__((vector_size(2 * LANES)));
    memcpy(&narrow, p, sizeof narrow);
    return __builtin_convertvector(narrow, words);
}

INLINE floats widen_bfloat16(const char *p) { return (floats)(widen(p) << 16); }

/* The multiplication corrects the exponent's bias, and normalises subnormal values. */
INLINE floats widen_float16(const char *p) {
    const words bits = widen(p), size = bits & 0x7FFF, special = (words)(size >= 0x7C00) & 0x7F800000;
    return (floats)((words)((floats)(size << 13) * 0x1p112f) | special | (bits & 0x8000) << 16);
}

INLINE float sum_one(floats a) { return (a[0] + a[2]) + (a[1] + a[3]); }

INLINE words masked(words bits, const words *mask) { return bits & *mask; }

INLINE words broadcast(const uint32_t *word) { return *word + (words){0}; }

INLINE four_floats sum_four(floats a, floats b, floats c, floats d) {
    return (four_floats){sum_one(a), sum_one(b), sum_one(c), sum_one(d)};
}

INLINE ints dot_shorts(ints sums, words w, words x) {
    return sums + ((ints)(w << 16) >> 16) * ((ints)(x << 16) >> 16) + ((ints)w >> 16) * ((ints)x >> 16);
}

/* Each half of a lane keeps its own sum, in 16 bits. */
INLINE ints dot_bytes(ints sums, words w, words x) {
    typedef int16_t shorts __attribute__((vector_size(4 * LANES)));
    const shorts even = (shorts)(x << 8) >> 8, odd = (shorts)x >> 8;
    return (ints)((halves)sums + (halves)(((shorts)w & 0xFF) * even + ((shorts)w >> 8) * odd));
}

INLINE ints settle_bytes(ints sums) { return ((ints)((words)sums << 16) >> 16) + (sums >> 16); }

#define MULTIPLY_INTS multiply_ints_portable
#define RUN run_portable
#include "run.h"
