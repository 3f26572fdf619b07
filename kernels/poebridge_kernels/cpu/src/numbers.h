/* Vectors, the three float formats, and exp. */
#pragma once

enum { SPAN = 2 * LANES }; /* the values that a float kernel takes at a time: one vector of bfloat16 */

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t pieces(int64_t n, int64_t size) { return (n + size - 1) / size; }
INLINE int64_t bytes_of(Format format) { return format == FLOAT32 ? 4 : 2; }

INLINE floats spread(float x) { return x - (floats){0}; }

INLINE floats load(const void *p) {
    floats v;
    memcpy(&v, p, sizeof v);
    return v;
}

INLINE void store(void *p, floats v) { memcpy(p, &v, sizeof v); }

#define EVERY_LANE(x) {x, x, x, x, x, x, x, x, x, x, x, x, x, x, x, x}
static const union {
    uint32_t each[16];
    words vector;
} HIGH_HALVES = {EVERY_LANE(0xFFFF0000)}, EVEN_BYTES = {EVERY_LANE(0x00FF00FF)}, LOW_NIBBLES = {EVERY_LANE(0x0F0F0F0F)},
  LOWEST_NIBBLES = {EVERY_LANE(0x000F000F)}, HIGH_BITS[] = {{EVERY_LANE(0x10101010)}, {EVERY_LANE(0x30303030)}};

INLINE floats choose(ints mask, floats yes, floats no) { return (floats)((mask & (ints)yes) | (~mask & (ints)no)); }

INLINE float sum_lanes(floats v) { return sum_four(v, v, v, v)[0]; }

INLINE floats widen_all(const char *p, Format format) {
    return format == FLOAT32 ? load(p) : format == BFLOAT16 ? widen_bfloat16(p) : widen_float16(p);
}

/* The vector from value i on, of a row of n. Lanes past the row's end are zero, and are not read. */
INLINE floats load_at(const void *row, int64_t i, int64_t n, Format format) {
    const char *p = (const char *)row + i * bytes_of(format);
    if (i + LANES <= n) return widen_all(p, format);
    char rest[sizeof(floats)] = {0};
    memcpy(rest, p, (n - i) * bytes_of(format));
    return widen_all(rest, format);
}

INLINE void store_at(float *row, int64_t i, int64_t n, floats v) {
    if (i + LANES <= n) {
        store(row + i, v);
    } else {
        float rest[LANES];
        store(rest, v);
        memcpy(row + i, rest, (n - i) * sizeof(float));
    }
}

/* One half of a span. bfloat16's halves are its even and its odd values, which take one instruction each. */
INLINE floats load_half(const char *span, int half, Format format) {
    if (format != BFLOAT16) return widen_all(span + half * LANES * bytes_of(format), format);
    return (floats)(half ? masked((words)load(span), &HIGH_HALVES.vector) : (words)load(span) << 16);
}

INLINE uint32_t bits_of(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

INLINE float float_of(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

/* Both round to the nearest, with ties to even. */
INLINE uint16_t to_bfloat16(float x) {
    const uint32_t bits = bits_of(x);
    return (bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

INLINE uint16_t to_float16(float x) {
    const uint32_t sign = bits_of(x) >> 16 & 0x8000, size = bits_of(x) & 0x7FFFFFFF;
    if (size >= bits_of(65520)) return sign | (size > 0x7F800000 ? 0x7E00 : 0x7C00);
    if (size < bits_of(0x1p-14f)) return sign | (bits_of(float_of(size) + 0.5f) - bits_of(0.5f)); /* subnormal */
    return sign | (size - (112u << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
}

/* Adding this to a float below 2^22 rounds it to an integer, which the sum's low bits then hold. */
static const float ROUNDER = 0x1.8p23f;

/* To within 2e-7. It is 0 below -80, which keeps slow subnormal numbers out of what follows. NaN stays. */
INLINE floats exp_of(floats x) {
    const ints vanishes = x < -80.0f;
    x = choose(x > 88.0f, spread(88), x);
    const floats shifted = fused(x, spread(1.44269504f), spread(ROUNDER)), twos = shifted - ROUNDER;
    const floats rest = fused(twos, spread(2.12194440e-4f), fused(twos, spread(-0.693359375f), x));
    floats series = spread(1.0f / 720);
    const float factors[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    UNROLLED for (int i = 0; i < 6; i++) series = fused(series, rest, spread(factors[i]));
    return (floats)((ints)(series * (floats)(((words)shifted + 127) << 23)) & ~vanishes);
}

/* The highest of n values, passing over NaN. */
INLINE float highest(const float *x, int64_t n) {
    floats lanes = spread(-INFINITY);
    float best = -INFINITY;
    int64_t i = 0;
    for (; i + LANES <= n; i += LANES) lanes = choose(load(x + i) > lanes, load(x + i), lanes);
    for (; i < n; i++) best = x[i] > best ? x[i] : best;
    for (int lane = 0; lane < LANES; lane++) best = lanes[lane] > best ? lanes[lane] : best;
    return best;
}

/* The sum of exp((x - top) * scale) over n values. If `out` is given, it gets the terms, in whole vectors. */
INLINE float sum_exp(const float *x, int64_t n, float top, float scale, float *out) {
    floats sums = {0};
    for (int64_t i = 0; i < n; i += LANES) {
        floats terms = exp_of((load_at(x, i, n, FLOAT32) - top) * scale);
        if (i + LANES > n)
            for (int lane = 0; lane < LANES; lane++) terms[lane] = i + lane < n ? terms[lane] : 0;
        if (out) store(out + i, terms);
        sums += terms;
    }
    return sum_lanes(sums);
}
