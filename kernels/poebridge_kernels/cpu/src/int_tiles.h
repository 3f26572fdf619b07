/* Dot products of a few tokens with packed weights.
 *
 * Each lane is one output, so a token costs one broadcast and nothing is summed across lanes. The input is rounded
 * to integers too, with a scale for each group, and a group's sum is exact. It gets 8 bits, except beside 8-bit levels
 * if the instruction set has no whole dot product of bytes; there it gets 16. So it does in the affine formats, which
 * hold checkpoints that were made for 16-bit inputs. With 8, their logits would stray further than they do in bfloat16.
 */
#pragma once

INLINE int takes_bytes(Format format) { return !is_affine(format) && (group_lines(format) < 8 || DOTS_WHOLE_BYTES); }

/* Sums are those of the levels less this. Levels with minima have no zero point, but above 4 bits their sums fit in 16
 * bits only if they are centred: 16 * 16 * 127 does for a group of 5 bits, and 8 * 32 * 127 for half a group of 6. */
INLINE int centre_of(Format format) { return has_minima(format) && !high_lines(format) ? 0 : zero_point(format); }

/* Whether each half of a lane has its own sum, and must begin at its own offset to end within 16 bits. */
INLINE int splits_offset(Format format) { return !DOTS_WHOLE_BYTES && high_lines(format); }

/* Vector v of the weights that a group's centred level 0 stands for, in a format with minima. */
INLINE floats centre_weights(const char *stored, uint64_t group, int v, Format format) {
    const floats minima = scales_of(stored, group, 1, v, format);
    return centre_of(format) ? fused(scales_of(stored, group, 0, v, format), spread(centre_of(format)), minima) : minima;
}

/* One group of one token's input. Its levels are bytes in order; or 16 bits each, the even ones and then the odd. */
typedef struct {
    float scale;
    int32_t offset; /* takes the weights' centre out of the sum; in an affine format, a zero point of 1 */
    uint32_t levels[];
} Input;

/* For a format with pairs of scales, one more word follows the levels. Beside minima it is the sum of the rounded
 * inputs, as a float. Beside halves it is the second half's offset, and `offset` is the first's. */
enum { EXTRA = GROUP / 4 };

INLINE int64_t input_bytes(Format format) {
    return sizeof(Input) + GROUP * (takes_bytes(format) ? 1 : 2) + has_pairs(format) * sizeof(uint32_t);
}

INLINE Input *input_at(const void *first, int64_t i, Format format) {
    return (Input *)((char *)first + i * input_bytes(format));
}

INLINE Tiling int_tiling(int64_t tokens) { return tiling_of(tokens, INT_TOKENS, 1); }

/* The offset for n of an input's levels. */
INLINE uint32_t offset_of(const uint32_t *levels, int n, Format format) {
    const uint32_t factor = -(is_affine(format) ? 1 : centre_of(format));
    uint32_t sum = 0, upper = 0;
    ROLLED for (int j = 0; j < n; j++) sum += levels[j], upper += levels[j] & -(j / 2 % 2);
    return splits_offset(format) ? (uint16_t)((sum - upper) * factor) | upper * factor << 16 : sum * factor;
}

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
        out->offset = (int32_t)offset_of(levels, has_halves(format) ? GROUP / 2 : GROUP, format);
        if (has_halves(format)) out->levels[EXTRA] = offset_of(levels + GROUP / 2, GROUP / 2, format);
        if (has_minima(format)) out->levels[EXTRA] = bits_of((int32_t)sum * out->scale);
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

/* A low line holds one or more sets of weights, which each meet one word of the input: its bytes, or its even and its
 * odd ones; its low and high nibbles; or in an affine format the four nibbles of each 16 bits. */
INLINE int line_sets(Format format) { return (takes_bytes(format) ? GROUP / 4 : GROUP / 2) / low_lines(format); }

INLINE words weights_of(const char *w, int line, int set, int v, Format format) {
    if (takes_bytes(format)) return four_levels(w, set * low_lines(format) + line, v, format);
    const words stored = (words)load(w + line * LINE + v * sizeof(words));
    if (is_affine(format)) return masked(stored >> 4 * set, &LOWEST_NIBBLES.vector);
    return set ? (words)((halves)stored >> 8) : masked(stored, &EVEN_BYTES.vector);
}

/* Adds one group to totals [tokens, VECTORS]; or one half of it, if each has a scale. A half is a set of each line. */
INLINE void dot_group(floats *totals, const char *w, uint64_t group, int half, const char *x, int tokens, Format format) {
    const int lines = low_lines(format), end = has_halves(format) ? half + 1 : line_sets(format);
    /* Where sums are whole and the zero point is fixed, they begin at the offset, which spares an addition. */
    const int begins_at_offset = (DOTS_WHOLE_BYTES && !is_affine(format)) || splits_offset(format);
    ints sums[INT_TOKENS * VECTORS] = {0};
    if (begins_at_offset && centre_of(format)) UNROLLED for (int i = 0; i < tokens * VECTORS; i++) {
        const Input *input = input_at(x, i / VECTORS, format);
        sums[i] += half ? (int32_t)input->levels[EXTRA] : input->offset;
    }
    UNROLLED for (int line = 0; line < lines; line++) UNROLLED for (int set = half; set < end; set++) {
        words weights[VECTORS];
        __asm__("" : "+r"(w)); /* each set loads its line anew */
        UNROLLED for (int v = 0; v < VECTORS; v++) weights[v] = weights_of(w, line, set, v, format);
        UNROLLED for (int t = 0; t < tokens; t++) {
            const words values = broadcast(input_at(x, t, format)->levels + set * lines + line);
            UNROLLED for (int v = 0, i = t * VECTORS; v < VECTORS; v++, i++) sums[i] =
                takes_bytes(format) ? dot_bytes(sums[i], weights[v], values) : dot_shorts(sums[i], weights[v], values);
        }
    }
    const char *stored = w + levels_to_scales(group, format);
    UNROLLED for (int v = 0; v < VECTORS; v++) {
        const floats scales = scales_of(stored, group, half, v, format);
        const floats centres = has_minima(format) ? centre_weights(stored, group, v, format) : (floats){0};
        words zeros = (!begins_at_offset && centre_of(format)) + (words){0}; /* in units of the input's offset */
        if (is_affine(format)) zeros = affine_zeros_of(stored, v);
        UNROLLED for (int t = 0, i = v; t < tokens; t++, i += VECTORS) {
            const Input *input = input_at(x, t, format);
            const words sum = (words)(takes_bytes(format) ? settle_bytes(sums[i]) : sums[i]);
            const words exact = sum + zeros * (uint32_t)input->offset;
            totals[i] = fused(__builtin_convertvector((ints)exact, floats), scales * input->scale, totals[i]);
            if (has_minima(format)) totals[i] = fused(centres, (floats)broadcast(input->levels + EXTRA), totals[i]);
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
            dot_group(own, w, group, 0, x, tokens, format);
            if (has_halves(format)) dot_group(own, w, group, 1, x, tokens, format);
        }
        if (VECTORS == 1) UNROLLED for (int t = 0; t < tokens; t++) totals[s][t] = held[t];
    }
    p->ahead[0] += groups * advance;
    for (int s = 0; s < streams; s++)
        for (int64_t v = 0, row = (s * p->run + p->first) * PANEL; v < VECTORS && row < p->outputs; v++, row += LANES)
            for (int t = 0; t < tokens; t++) store_at(row_of(p->out, t), row, p->outputs, totals[s][t * VECTORS + v]);
}

/* For at most INT_TOKENS tokens. */
__attribute__((visibility("hidden"))) void MULTIPLY_INTS(Product *p, int tokens);

#ifndef BORROWS_INT_TILES
/* With several formats in one function, GCC keeps a tile's sums on the stack. */
#define DEFINE_TILES(format, ...)                                                                                \
    OUTLINE void multiply_##format(Product *p, int tokens) { WITH_COUNT(tokens, INT_TOKENS, int_tiles(p, T, format)) }
EACH_PACKED(DEFINE_TILES)

void MULTIPLY_INTS(Product *p, int tokens) {
#define TILES_OF(format, ...) [format] = multiply_##format,
    static void (*const tiles[])(Product *, int) = {EACH_PACKED(TILES_OF)};
    tiles[p->weight.format](p, tokens);
}
#endif
