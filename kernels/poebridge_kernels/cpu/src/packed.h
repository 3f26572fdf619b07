/* Reading packed weights, a vector of outputs at a time. `packed.py` describes the layout, and has the same traits. */
#pragma once

enum {
    PANEL = 16, /* outputs that are stored together */
    GROUP = 32, /* inputs that share a scale */
    VECTORS = PANEL / LANES,
};

typedef enum { BFLOAT16_SCALES, FLOAT16_SCALES, AFFINE, MINIMA, HALVES } Scales;

/* Each format, with the bits of a level, the groups in a bundle, and the kind of its scales. A bundle is the levels of
 * some groups, and then their scales. */
#define EACH_PACKED(X)                                                                                           \
    X(INT8, 8, 1, BFLOAT16_SCALES)                                                                               \
    X(INT4, 4, 1, BFLOAT16_SCALES)                                                                               \
    X(AFFINE4_32, 4, 1, AFFINE)                                                                                  \
    X(AFFINE4_128, 4, 4, AFFINE)                                                                                 \
    X(Q8_0, 8, 1, FLOAT16_SCALES)                                                                                \
    X(Q4_0, 4, 1, FLOAT16_SCALES)                                                                                \
    X(Q5_0, 5, 1, FLOAT16_SCALES)                                                                                \
    X(Q4_K, 4, 8, MINIMA)                                                                                        \
    X(Q5_K, 5, 8, MINIMA)                                                                                        \
    X(Q6_K, 6, 8, HALVES)

#define PACKING(format, ...) [format] = {__VA_ARGS__},
static const struct {
    int bits, groups;
    Scales scales;
} PACKINGS[] = {EACH_PACKED(PACKING)};

INLINE int is_packed(Format format) { return PACKINGS[format].bits > 0; }
INLINE int is_affine(Format format) { return PACKINGS[format].scales == AFFINE; }
INLINE int has_minima(Format format) { return PACKINGS[format].scales == MINIMA; }
INLINE int has_halves(Format format) { return PACKINGS[format].scales == HALVES; }
INLINE int has_pairs(Format format) { return has_minima(format) || has_halves(format); }

/* A group has a line for each bit of a level. The low lines hold bytes or nibbles, and the rest any higher bits. */
INLINE int group_lines(Format format) { return PACKINGS[format].bits; }
INLINE int low_lines(Format format) { return group_lines(format) == 8 ? 8 : 4; }
INLINE int high_lines(Format format) { return group_lines(format) - low_lines(format); }
INLINE int zero_point(Format format) { return 1 << (PACKINGS[format].bits - 1); }

INLINE int bundle_groups(Format format) { return PACKINGS[format].groups; }
INLINE int64_t level_bytes(Format format) { return bundle_groups(format) * group_lines(format) * LINE; }

INLINE int64_t bundle_bytes(Format format) {
    return level_bytes(format) + PANEL * (has_pairs(format) ? 2 * bundle_groups(format) + 4 : is_affine(format) ? 4 : 2);
}

/* Where a group's levels lie in a panel, and how much further on its bundle's scales do. */
INLINE int64_t levels_at(uint64_t group, Format format) {
    const int n = bundle_groups(format);
    return group / n * bundle_bytes(format) + group % n * group_lines(format) * LINE;
}

INLINE int64_t levels_to_scales(uint64_t group, Format format) {
    return level_bytes(format) - group % bundle_groups(format) * group_lines(format) * LINE;
}

/* Vector v of the levels of a group's inputs 4i to 4i + 3, as bytes. */
INLINE words four_levels(const char *w, int i, int v, Format format) {
    const int high = high_lines(format);
    w += v * sizeof(words);
    if (low_lines(format) == 8) return (words)load(w + i * LINE);
    const words nibbles = masked((words)load(w + i % 4 * LINE) >> i / 4 * 4, &LOW_NIBBLES.vector);
    if (!high) return nibbles;
    const words line = (words)load(w + (4 + i % high) * LINE);
    const int bit = i - i % high;
    return nibbles | masked(bit < 4 ? line << (4 - bit) : line >> (bit - 4), &HIGH_BITS[high - 1].vector);
}

/* Vector v of a group's scales, from its bundle's. Of a pair, `which` picks one. An affine format's scale is a float32,
 * whose lowest 4 bits are the zero point. */
INLINE floats scales_of(const char *stored, uint64_t group, int which, int v, Format format) {
    if (is_affine(format)) return (floats)((words)load(stored + v * sizeof(words)) & ~15u);
    stored += v * 2 * LANES;
    if (PACKINGS[format].scales == BFLOAT16_SCALES) return widen_bfloat16(stored);
    if (PACKINGS[format].scales == FLOAT16_SCALES) return widen_float16(stored);
    const int n = bundle_groups(format);
    const words pairs = (words)widen_bfloat16(stored + group % n * 2 * PANEL); /* in each lane's top two bytes */
    const floats multiples = __builtin_convertvector((ints)(which ? pairs : pairs << 8) >> 24, floats);
    return multiples * widen_float16(stored + (n + which) * 2 * PANEL);
}

INLINE words affine_zeros_of(const char *stored, int v) { return (words)load(stored + v * sizeof(words)) & 15; }
