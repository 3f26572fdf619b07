/* Dot products of a few tokens with packed int8 or int4 weights. `packed.py` describes the layout.
 *
 * Each lane is one output, so a token costs one broadcast and nothing is summed across lanes. The input is rounded
 * to integers too, with a scale for each group: to 16 bits for int8, and to 8 for int4. A group's sum is exact.
 */
#pragma once

enum {
    PANEL = 16, /* outputs that are stored together */
    GROUP = 32, /* inputs that share a scale */
    VECTORS = PANEL / LANES,
    SCALE_BYTES = 2 * PANEL,
};

INLINE int group_lines(Format format) { return format == INT8 ? 8 : 4; }
INLINE int64_t group_bytes(Format format) { return group_lines(format) * LINE + SCALE_BYTES; }
INLINE int zero_point(Format format) { return format == INT8 ? 128 : 8; }

/* One group of one token's input. int4 takes half of its room. */
typedef struct {
    float scale;
    int32_t offset; /* takes the weights' zero point out of the sum */
    union {
        int16_t shorts[GROUP]; /* the even inputs, and then the odd ones */
        int8_t bytes[GROUP];
        uint32_t words[GROUP / 2];
    };
} Input;

/* The prepared input is [tokens, groups]. A NaN or an infinity becomes the scale, and so spoils the row. */
INLINE void prepare_ints(Input *restrict out, const float *restrict x, int64_t width, Format format) {
    const float limit = format == INT8 ? 32767 : 127;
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
        out->scale = float_of(peak) / limit, out->offset = (int32_t)(sum * -zero_point(format));
        if (format == INT4) {
            ROLLED for (int j = 0; j < GROUP; j++) out->bytes[j] = (int8_t)levels[j];
        } else {
            ROLLED for (int j = 0; j < GROUP / 2; j++)
                out->shorts[j] = (int16_t)levels[2 * j], out->shorts[GROUP / 2 + j] = (int16_t)levels[2 * j + 1];
        }
    }
}

/* Adds one group to totals [tokens, VECTORS]. A line holds two sets of weights: int8's even and odd bytes, or
 * int4's low and high nibbles. */
INLINE void dot_group(floats *totals, const char *w, const Input *x, int64_t groups, const char *ahead,
                      int64_t gap, int tokens, Format format) {
    const int lines = group_lines(format);
    ints sums[INT_TOKENS * VECTORS] = {0};
    UNROLLED for (int line = 0; line < lines; line++) {
        prefetch(ahead + line * gap);
        UNROLLED for (int set = 0; set < 2; set++) {
            words weights[VECTORS];
            __asm__("" : "+r"(w)); /* each set loads its line anew */
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                const words both = (words)load(w + line * LINE + v * sizeof(words));
                weights[v] = format == INT4 ? masked(both >> 4 * set, &LOW_NIBBLES.vector)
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
        const floats scales = widen_bfloat16(w + lines * LINE + v * 2 * LANES);
        UNROLLED for (int t = 0, i = v; t < tokens; t++, i += VECTORS) {
            const words sum = (words)(format == INT4 ? settle_bytes(sums[i]) : sums[i]);
            const words exact = sum + (uint32_t)x[t * groups].offset;
            totals[i] = fused(__builtin_convertvector((ints)exact, floats), scales * x[t * groups].scale, totals[i]);
        }
    }
}

/* One panel of each stream. They take turns, a group at a time. */
INLINE void int_tiles(Product *p, int tokens, Format format) {
    const int64_t groups = pieces(p->width, GROUP), advance = pieces(group_bytes(format), p->ratio);
    const int64_t streams = pieces(pieces(p->outputs, PANEL) - p->first, p->run), apart = p->run * p->weight.stride;
    const int64_t gap = LINE / p->ratio;
    const char *w = row_of(p->weight, p->first), *ahead = p->ahead[0];
    floats totals[STREAMS][INT_TOKENS * VECTORS];
    for (int s = 0; s < streams; s++) UNROLLED for (int i = 0; i < tokens * VECTORS; i++) totals[s][i] = (floats){0};
    ROLLED for (int64_t group = 0; group < groups; group++, w += group_bytes(format), ahead += advance)
        ROLLED for (int s = 0; s < streams; s++) {
            const Input *x = (const Input *)p->x + group;
            __asm__("" : "+r"(x)); /* or the compiler would copy all its broadcasts to the stack */
            dot_group(totals[s], w + s * apart, x, groups, ahead + s * apart, gap, tokens, format);
        }
    p->ahead[0] = ahead;
    for (int s = 0; s < streams; s++)
        for (int64_t v = 0, row = (s * p->run + p->first) * PANEL; v < VECTORS && row < p->outputs; v++, row += LANES)
            for (int t = 0; t < tokens; t++) store_at(row_of(p->out, t), row, p->outputs, totals[s][t * VECTORS + v]);
}

/* For at most INT_TOKENS tokens. */
OUTLINE void multiply_ints(Product *p, int tokens) {
    if (p->weight.format == INT8) WITH_COUNT(tokens, INT_TOKENS, int_tiles(p, T, INT8))
    else WITH_COUNT(tokens, INT_TOKENS, int_tiles(p, T, INT4))
}
