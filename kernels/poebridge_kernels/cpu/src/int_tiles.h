/* Dot products of a few tokens with packed weights. `packed.py` describes the layout.
 *
 * Each lane is one output, so a token costs one broadcast and nothing is summed across lanes. The input is rounded
 * to integers too, with a scale for each group: to 8 bits for int4, and to 16 for the others. A group's sum is exact.
 * The affine formats hold checkpoints that were made for 16-bit inputs. With 8, many tokens would take two thirds of
 * the time, but the logits would stray further than they do in bfloat16.
 */
#pragma once

enum {
    PANEL = 16, /* outputs that are stored together */
    GROUP = 32, /* inputs that share a scale */
    VECTORS = PANEL / LANES,
};

INLINE int is_affine(Format format) { return format == AFFINE4_32 || format == AFFINE4_128; }
INLINE int group_lines(Format format) { return format == INT8 ? 8 : 4; }
INLINE int zero_point(Format format) { return format == INT8 ? 128 : 8; }

/* A bundle is the groups that share the weights' scales, and then those scales. */
INLINE int bundle_groups(Format format) { return format == AFFINE4_128 ? 4 : 1; }
INLINE int64_t level_bytes(Format format) { return bundle_groups(format) * group_lines(format) * LINE; }
INLINE int64_t bundle_bytes(Format format) { return level_bytes(format) + PANEL * (is_affine(format) ? 4 : 2); }

/* Where a group's levels lie in a panel, and how much further on its scales do. */
INLINE int64_t levels_at(uint64_t group, Format format) {
    const int n = bundle_groups(format);
    return group / n * bundle_bytes(format) + group % n * group_lines(format) * LINE;
}

INLINE int64_t levels_to_scales(uint64_t group, Format format) {
    return level_bytes(format) - group % bundle_groups(format) * group_lines(format) * LINE;
}

/* Vector v of a bundle's scales. An affine format's scale is a float32, whose lowest 4 bits are the zero point. */
INLINE floats scales_of(const char *stored, int v, Format format) {
    if (is_affine(format)) return (floats)((words)load(stored + v * sizeof(words)) & ~15u);
    return widen_bfloat16(stored + v * 2 * LANES);
}

INLINE words affine_zeros_of(const char *stored, int v) { return (words)load(stored + v * sizeof(words)) & 15; }

/* One group of one token's input. int4 takes half of its room. */
typedef struct {
    float scale;
    int32_t offset; /* takes the weights' zero point out of the sum; in an affine format, a zero point of 1 */
    union {
        int16_t shorts[GROUP]; /* the even inputs, and then the odd ones */
        int8_t bytes[GROUP];
        uint32_t words[GROUP / 2];
    };
} Input;

/* The prepared input is [tokens, groups]. A NaN or an infinity makes the scale NaN, and so the whole row. */
INLINE void prepare_ints(Input *restrict out, const float *restrict x, int64_t width, Format format) {
    const float limit = format == INT4 ? 127 : 32767;
    for (int64_t i = 0; i < width; i += GROUP, out++) {
        float padded[GROUP];
        const float *group = x + i;
        if (i + GROUP > width) group = memcpy(memset(padded, 0, sizeof padded), group, (width - i) * sizeof *x);
        uint32_t peak = bits_of(1e-30f), sum = 0, levels[GROUP];
        ROLLED for (int j = 0; j < GROUP; j++) {
            const uint32_t size = bits_of(group[j]) & 0x7FFFFFFF;
            peak = size > peak ? size : peak;
        }
        const float factor = limit / float_of(peak);
        ROLLED for (int j = 0; j < GROUP; j++)
            sum += levels[j] = bits_of(group[j] * factor + ROUNDER) - bits_of(ROUNDER);
        out->scale = isfinite(float_of(peak)) ? float_of(peak) / limit : NAN;
        out->offset = (int32_t)(sum * -(is_affine(format) ? 1 : zero_point(format)));
        if (format == INT4) {
            ROLLED for (int j = 0; j < GROUP; j++) out->bytes[j] = (int8_t)levels[j];
        } else {
            ROLLED for (int j = 0; j < GROUP / 2; j++)
                out->shorts[j] = (int16_t)levels[2 * j], out->shorts[GROUP / 2 + j] = (int16_t)levels[2 * j + 1];
        }
    }
}

/* Adds one group to totals [tokens, VECTORS]. A line holds several sets of weights: int8's even and odd bytes,
 * int4's low and high nibbles, or in an affine format the four nibbles of each 16 bits. */
INLINE void dot_group(floats *totals, const char *w, int64_t to_scales, const Input *x, int64_t groups,
                      const char *ahead, int64_t gap, int tokens, Format format) {
    const int lines = group_lines(format), sets = is_affine(format) ? 4 : 2;
    ints sums[INT_TOKENS * VECTORS] = {0};
    UNROLLED for (int line = 0; line < lines; line++) {
        prefetch(ahead + line * gap);
        UNROLLED for (int set = 0; set < sets; set++) {
            words weights[VECTORS];
            __asm__("" : "+r"(w)); /* each set loads its line anew */
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                const words both = (words)load(w + line * LINE + v * sizeof(words));
                const words *nibbles = is_affine(format) ? &LOWEST_NIBBLES.vector : &LOW_NIBBLES.vector;
                weights[v] = format != INT8 ? masked(both >> 4 * set, nibbles)
                             : set          ? (words)((halves)both >> 8)
                                            : masked(both, &EVEN_BYTES.vector);
            }
            UNROLLED for (int t = 0; t < tokens; t++) {
                const words values = broadcast(x[t * groups].words + set * lines + line);
                UNROLLED for (int v = 0, i = t * VECTORS; v < VECTORS; v++, i++) sums[i] =
                    format == INT4 ? dot_bytes(sums[i], weights[v], values) : dot_shorts(sums[i], weights[v], values);
            }
        }
    }
    prefetch(ahead + lines * gap);
    UNROLLED for (int v = 0; v < VECTORS; v++) {
        const floats scales = scales_of(w + to_scales, v, format);
        words zeros = 1 + (words){0}; /* in units of the input's offset */
        if (is_affine(format)) zeros = affine_zeros_of(w + to_scales, v);
        UNROLLED for (int t = 0, i = v; t < tokens; t++, i += VECTORS) {
            const words sum = (words)(format == INT4 ? settle_bytes(sums[i]) : sums[i]);
            const words exact = sum + zeros * (uint32_t)x[t * groups].offset;
            totals[i] = fused(__builtin_convertvector((ints)exact, floats), scales * x[t * groups].scale, totals[i]);
        }
    }
}

/* One panel of each stream. They take turns, a group at a time. */
INLINE void int_tiles(Product *p, int tokens, Format format) {
    const int64_t groups = pieces(p->width, GROUP);
    const int64_t advance = pieces(bundle_bytes(format) / bundle_groups(format), p->ratio);
    const int64_t streams = pieces(pieces(p->outputs, PANEL) - p->first, p->run), apart = p->run * p->weight.stride;
    const int64_t gap = LINE / p->ratio;
    const char *panel = row_of(p->weight, p->first), *ahead = p->ahead[0];
    floats totals[STREAMS][INT_TOKENS * VECTORS];
    for (int s = 0; s < streams; s++) UNROLLED for (int i = 0; i < tokens * VECTORS; i++) totals[s][i] = (floats){0};
    ROLLED for (int64_t group = 0; group < groups; group++, ahead += advance) {
        const char *w = panel + levels_at(group, format);
        const int64_t to_scales = levels_to_scales(group, format);
        ROLLED for (int s = 0; s < streams; s++) {
            const Input *x = (const Input *)p->x + group;
            __asm__("" : "+r"(x)); /* or the compiler would copy all its broadcasts to the stack */
            dot_group(totals[s], w + s * apart, to_scales, x, groups, ahead + s * apart, gap, tokens, format);
        }
    }
    p->ahead[0] = ahead;
    for (int s = 0; s < streams; s++)
        for (int64_t v = 0, row = (s * p->run + p->first) * PANEL; v < VECTORS && row < p->outputs; v++, row += LANES)
            for (int t = 0; t < tokens; t++) store_at(row_of(p->out, t), row, p->outputs, totals[s][t * VECTORS + v]);
}

/* For at most INT_TOKENS tokens. With both affine formats in one function, GCC keeps a tile's sums on the stack. */
OUTLINE void multiply_ints(Product *p, int tokens) {
    if (p->weight.format == INT8) WITH_COUNT(tokens, INT_TOKENS, int_tiles(p, T, INT8))
    else WITH_COUNT(tokens, INT_TOKENS, int_tiles(p, T, INT4))
}

OUTLINE void multiply_affine_32(Product *p, int tokens) { WITH_COUNT(tokens, INT_TOKENS, int_tiles(p, T, AFFINE4_32)) }

OUTLINE void multiply_affine_128(Product *p, int tokens) {
    WITH_COUNT(tokens, INT_TOKENS, int_tiles(p, T, AFFINE4_128))
}
