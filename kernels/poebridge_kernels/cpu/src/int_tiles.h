/* Dot products of a few tokens with packed weights. `packed.py` describes the layout.
 *
 * Each lane is one output, so a token costs one broadcast and nothing is summed across lanes. The input is rounded
 * to integers too, with a scale for each group, and a group's sum is exact. It gets 8 bits for int4, and for int8 if
 * the instruction set has a whole dot product of bytes; otherwise 16. The affine formats hold checkpoints that were
 * made for 16-bit inputs. With 8, their logits would stray further than they do in bfloat16.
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

INLINE int takes_bytes(Format format) { return format == INT4 || (format == INT8 && DOTS_WHOLE_BYTES); }

/* One group of one token's input. Its levels are bytes in order; or 16 bits each, the even ones and then the odd. */
typedef struct {
    float scale;
    int32_t offset; /* takes the weights' zero point out of the sum; in an affine format, a zero point of 1 */
    uint32_t levels[];
} Input;

INLINE int64_t input_bytes(Format format) { return sizeof(Input) + GROUP * (takes_bytes(format) ? 1 : 2); }
INLINE Input *input_at(const void *first, int64_t i, Format format) {
    return (Input *)((char *)first + i * input_bytes(format));
}

INLINE Tiling int_tiling(int64_t tokens) { return tiling_of(tokens, INT_TOKENS, 1); }

/* The prepared input is [tiles, groups, tokens]. A NaN or an infinity makes the scale NaN, and so the whole row. */
INLINE void prepare_ints(char *prepared, int64_t token, int64_t tokens, const float *restrict x, int64_t width,
                         Format format) {
    const float limit = takes_bytes(format) ? 127 : 32767;
    const Places places = places_of(int_tiling(tokens), token, pieces(width, GROUP));
    for (int64_t i = 0, place = places.first; i < width; i += GROUP, place += places.apart) {
        Input *restrict out = input_at(prepared, place, format);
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
        if (takes_bytes(format)) {
            ROLLED for (int j = 0; j < GROUP; j++) ((uint8_t *)out->levels)[j] = (uint8_t)levels[j];
        } else {
            uint16_t shorts[GROUP];
            ROLLED for (int j = 0; j < GROUP / 2; j++)
                shorts[j] = (uint16_t)levels[2 * j], shorts[GROUP / 2 + j] = (uint16_t)levels[2 * j + 1];
            memcpy(out->levels, shorts, sizeof shorts);
        }
    }
}

/* A line holds one or more sets of weights, which each meet one word of the input: int8's bytes, or its even and its
 * odd ones; int4's low and high nibbles; or in an affine format the four nibbles of each 16 bits. */
INLINE int line_sets(Format format) { return (takes_bytes(format) ? GROUP / 4 : GROUP / 2) / group_lines(format); }

INLINE words weights_of(words line, int set, Format format) {
    if (is_affine(format)) return masked(line >> 4 * set, &LOWEST_NIBBLES.vector);
    if (format == INT4) return masked(line >> 4 * set, &LOW_NIBBLES.vector);
    return takes_bytes(format) ? line : set ? (words)((halves)line >> 8) : masked(line, &EVEN_BYTES.vector);
}

/* Adds one group to totals [tokens, VECTORS]. */
INLINE void dot_group(floats *totals, const char *w, int64_t to_scales, const char *x, int tokens, Format format) {
    const int lines = group_lines(format);
    /* Where sums are whole and the zero point is fixed, they begin at the offset, which spares an addition. */
    const int begins_at_offset = DOTS_WHOLE_BYTES && !is_affine(format);
    ints sums[INT_TOKENS * VECTORS] = {0};
    if (begins_at_offset) UNROLLED for (int i = 0; i < tokens * VECTORS; i++)
        sums[i] += input_at(x, i / VECTORS, format)->offset;
    UNROLLED for (int line = 0; line < lines; line++) UNROLLED for (int set = 0; set < line_sets(format); set++) {
        words weights[VECTORS];
        __asm__("" : "+r"(w)); /* each set loads its line anew */
        UNROLLED for (int v = 0; v < VECTORS; v++)
            weights[v] = weights_of((words)load(w + line * LINE + v * sizeof(words)), set, format);
        UNROLLED for (int t = 0; t < tokens; t++) {
            const words values = broadcast(input_at(x, t, format)->levels + set * lines + line);
            UNROLLED for (int v = 0, i = t * VECTORS; v < VECTORS; v++, i++) sums[i] =
                takes_bytes(format) ? dot_bytes(sums[i], weights[v], values) : dot_shorts(sums[i], weights[v], values);
        }
    }
    UNROLLED for (int v = 0; v < VECTORS; v++) {
        const floats scales = scales_of(w + to_scales, v, format);
        words zeros = !begins_at_offset + (words){0}; /* in units of the input's offset */
        if (is_affine(format)) zeros = affine_zeros_of(w + to_scales, v);
        UNROLLED for (int t = 0, i = v; t < tokens; t++, i += VECTORS) {
            const Input *input = input_at(x, t, format);
            const words sum = (words)(takes_bytes(format) ? settle_bytes(sums[i]) : sums[i]);
            const words exact = sum + zeros * (uint32_t)input->offset;
            totals[i] = fused(__builtin_convertvector((ints)exact, floats), scales * input->scale, totals[i]);
        }
    }
}

/* One panel of each stream. Several streams take turns, a group at a time. During a turn the totals stay in
 * registers, if a vector is a whole panel: narrower ones need all their registers for the sums. */
INLINE void int_tiles(Product *p, int tokens, Format format) {
    const int64_t groups = pieces(p->width, GROUP), cache = p->fetching.cache;
    const int64_t advance = pieces(bundle_bytes(format) / bundle_groups(format), p->ratio);
    const int64_t streams = pieces(pieces(p->outputs, PANEL) - p->first, p->run), apart = p->run * p->weight.stride;
    const int64_t turn = streams == 1 && VECTORS == 1 ? groups : 1;
    const char *panel = row_of(p->weight, p->first);
    floats totals[MOST_STREAMS][INT_TOKENS * VECTORS];
    for (int s = 0; s < streams; s++) UNROLLED for (int i = 0; i < tokens * VECTORS; i++) totals[s][i] = (floats){0};
    ROLLED for (int64_t first = 0; first < groups; first += turn) ROLLED for (int s = 0; s < streams; s++) {
        const char *ahead = p->ahead[0] + s * apart;
        floats held[INT_TOKENS], *own = VECTORS == 1 ? held : totals[s];
        if (VECTORS == 1) UNROLLED for (int t = 0; t < tokens; t++) held[t] = totals[s][t];
        ROLLED for (int64_t group = first; group < first + turn; group++) {
            const char *x = (char *)input_at(p->x, group * tokens, format);
            __asm__("" : "+r"(x)); /* or the compiler would copy all its broadcasts to the stack */
            if (advance > LINE) prefetch(ahead + group * advance, group_lines(format) + 1, cache);
            else prefetch(ahead + group * advance, 1, cache);
            const char *w = panel + s * apart + levels_at(group, format);
            dot_group(own, w, levels_to_scales(group, format), x, tokens, format);
        }
        if (VECTORS == 1) UNROLLED for (int t = 0; t < tokens; t++) totals[s][t] = held[t];
    }
    p->ahead[0] += groups * advance;
    for (int s = 0; s < streams; s++)
        for (int64_t v = 0, row = (s * p->run + p->first) * PANEL; v < VECTORS && row < p->outputs; v++, row += LANES)
            for (int t = 0; t < tokens; t++) store_at(row_of(p->out, t), row, p->outputs, totals[s][t * VECTORS + v]);
}

/* For at most INT_TOKENS tokens. With several formats in one function, GCC keeps a tile's sums on the stack. */
OUTLINE void multiply_int8(Product *p, int tokens) { WITH_COUNT(tokens, INT_TOKENS, int_tiles(p, T, INT8)) }
OUTLINE void multiply_int4(Product *p, int tokens) { WITH_COUNT(tokens, INT_TOKENS, int_tiles(p, T, INT4)) }
OUTLINE void multiply_affine_32(Product *p, int tokens) { WITH_COUNT(tokens, INT_TOKENS, int_tiles(p, T, AFFINE4_32)) }

OUTLINE void multiply_affine_128(Product *p, int tokens) {
    WITH_COUNT(tokens, INT_TOKENS, int_tiles(p, T, AFFINE4_128))
}
