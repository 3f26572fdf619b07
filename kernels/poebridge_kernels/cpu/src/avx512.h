/* The kernels on AVX-512 with VNNI. The including file names their STREAMS, and any more instructions. */

#define LANES 16
#include "base.h"

#if !defined FEATURES && defined HAS_BFLOAT16_DOT
#define FEATURES "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512bf16"
#elif !defined FEATURES
#define FEATURES "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni"
#endif

#ifdef __x86_64__
#ifndef EMULATES_AVX512
#include <immintrin.h>
#endif
BEGIN_TARGET(FEATURES)

enum { TALL_TOKENS = 6, INT_TOKENS = 12, DOTS_WHOLE_BYTES = 1 };

INLINE floats fused(floats a, floats b, floats c) { return _mm512_fmadd_ps(a, b, c); }

INLINE floats widen_float16(const char *p) { return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)p)); }

INLINE floats widen_bfloat16(const char *p) {
    return (floats)((words)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)p)) << 16);
}

INLINE words masked(words bits, const words *mask) { return bits & *mask; }

INLINE words broadcast(const uint32_t *word) { return *word + (words){0}; }

/* In each quarter of the result, the sums of that quarter of a, b, c and d. */
INLINE floats sum_quarters(floats a, floats b, floats c, floats d) {
    const floats ab = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
    const floats cd = _mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d);
    return _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xEE);
}

INLINE four_floats sum_four(floats a, floats b, floats c, floats d) {
    const floats all = sum_quarters(a, b, c, d);
    return (_mm512_extractf32x4_ps(all, 0) + _mm512_extractf32x4_ps(all, 2)) +
           (_mm512_extractf32x4_ps(all, 1) + _mm512_extractf32x4_ps(all, 3));
}

/* A tile nearly fills the registers. With intrinsics, GCC moves its sums about and spills some. */
#ifdef EMULATES_AVX512
#define DOT(instruction, emulated) return (__typeof__(sums))(emulated)
#else
#define DOT(instruction, emulated)                                                                               \
    __asm__ volatile(#instruction " %2, %1, %0" : "+v"(sums) : "v"(w), "v"(x));                                  \
    return sums
#endif

INLINE ints dot_shorts(ints sums, words w, words x) {
    DOT(vpdpwssd, _mm512_dpwssd_epi32((__m512i)sums, (__m512i)w, (__m512i)x));
}

INLINE ints dot_bytes(ints sums, words w, words x) {
    DOT(vpdpbusd, _mm512_dpbusd_epi32((__m512i)sums, (__m512i)w, (__m512i)x));
}

INLINE ints settle_bytes(ints sums) { return sums; }

#ifdef HAS_BFLOAT16_DOT
INLINE floats dot_bfloat16(floats sums, words w, words x) {
    DOT(vdpbf16ps, _mm512_dpbf16_ps(sums, (__m512bh)w, (__m512bh)x));
}

INLINE words broadcast_quarter(const char *p) {
    return (words)_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)p));
}

/* The first n 16-bit values, and then zeros. Nothing past them is read. */
INLINE words load_halves(const char *p, int64_t n) {
#ifdef EMULATES_AVX512
    words some = {0};
    return *(words *)memcpy(&some, p, 2 * n);
#else
    return (words)_mm512_maskz_loadu_epi16((uint32_t)((1ull << n) - 1), p);
#endif
}

/* For each byte of `codes`, that byte of the same quarter of `tables`. */
INLINE words look_up(words tables, words codes) { return (words)_mm512_shuffle_epi8((__m512i)tables, (__m512i)codes); }

/* The bytes whose bits are set in `places` become `value`. */
INLINE words with_byte(words bytes, uint64_t places, uint8_t value) {
    return (words)_mm512_mask_set1_epi8((__m512i)bytes, places, (char)value);
}

/* In each quarter, 16-bit values from the first or the second half of its low and its high bytes. */
INLINE words zip_bytes(words low, words high, int half) {
    if (half) return (words)_mm512_unpackhi_epi8((__m512i)low, (__m512i)high);
    return (words)_mm512_unpacklo_epi8((__m512i)low, (__m512i)high);
}
#endif

/* Integer tiles take long to compile, and are the same in all three files. */
#define MULTIPLY_INTS multiply_ints_avx512
#ifdef HAS_BFLOAT16_DOT
#define BORROWS_INT_TILES
#endif

#include "run.h"
END_TARGET
#endif
