/* A matmul with packed weights on AMX, for many tokens.
 *
 * AMX gives each group's exact sums, and vectors scale them just as `dot_group` does. So the result has the same bits,
 * and the number of tokens can decide which of the two runs. A group's levels already lie as a tile's rows must. AMX
 * multiplies only bytes, so an input of 16 bits is split in two.
 */
#pragma once

enum { AMX_LEAST_TOKENS = 7 }; /* with fewer, vectors keep up with memory */

typedef int8_t signed_bytes __attribute__((vector_size(LINE)));

/* One group of 16 tokens' input. One of 8 bits ends before `low`. */
typedef struct {
    float scales[AMX_ROWS];
    int8_t high[AMX_ROWS][GROUP];
    uint8_t low[AMX_ROWS][GROUP];
} AmxInput;

INLINE int64_t amx_input_bytes(Format format) {
    return takes_bytes(format) ? offsetof(AmxInput, low) : sizeof(AmxInput);
}

/* From `prepare_ints`' layout to an `AmxInput` for each group, from token `first` on. Rows past the last are zero. */
static void tile_int_input(char *out, const Product *p, int64_t first, int64_t tokens) {
    const int64_t groups = pieces(p->width, GROUP);
    const Format format = p->weight.format;
    Places places[AMX_ROWS];
    for (int64_t t = 0; t < tokens; t++) places[t] = places_of(int_tiling(p->all_tokens), first + t, groups);
    for (int64_t group = 0; group < groups; group++, out += amx_input_bytes(format)) {
        AmxInput *to = tokens < AMX_ROWS ? memset(out, 0, amx_input_bytes(format)) : out;
        for (int64_t t = 0; t < tokens; t++) {
            const Input *from = input_at(p->x, places[t].first + group * places[t].apart, format);
            to->scales[t] = from->scale;
            if (takes_bytes(format)) {
                memcpy(to->high[t], from->levels, GROUP);
                continue;
            }
            int16_t shorts[GROUP], levels[GROUP];
            memcpy(shorts, from->levels, sizeof shorts);
            ROLLED for (int j = 0; j < GROUP / 2; j++)
                levels[2 * j] = shorts[j], levels[2 * j + 1] = shorts[GROUP / 2 + j];
            ROLLED for (int j = 0; j < GROUP; j++) to->high[t][j] = levels[j] >> 8, to->low[t][j] = levels[j] & 255;
        }
    }
}

/* A group's levels less their zero points, in the order of their inputs. */
INLINE void centre_levels(signed_bytes *out, const char *panel, uint64_t group, Format format) {
    const char *w = panel + levels_at(group, format);
    words zeros = zero_point(format) + (words){0};
    if (is_affine(format)) zeros = affine_zeros_of(w + levels_to_scales(group, format), 0);
    zeros *= 0x01010101;
    UNROLLED for (int line = 0; line < group_lines(format); line++) {
        const words both = (words)load(w + line * LINE);
        if (format == INT8) out[line] = (signed_bytes)(both ^ zeros);
        else UNROLLED for (int set = 0; set < 2; set++)
            out[4 * set + line] = (signed_bytes)masked(both >> 4 * set, &LOW_NIBBLES.vector) - (signed_bytes)zeros;
    }
}

/* Tiles 4 and 5 hold the input. The others are named here, since even and odd groups have their own. */
#define MULTIPLY_GROUP(high_sums, low_sums, weights, levels, input, format)                                      \
    {                                                                                                            \
        amx_zero(high_sums);                                                                                     \
        amx_load(weights, levels, LINE);                                                                         \
        amx_load(4, input->high, GROUP);                                                                         \
        amx_dot(tdpbssd, high_sums, 4, weights);                                                                 \
        if (!takes_bytes(format)) {                                                                              \
            amx_zero(low_sums);                                                                                  \
            amx_load(5, input->low, GROUP);                                                                      \
            amx_dot(tdpbusd, low_sums, 5, weights);                                                              \
        }                                                                                                        \
    }

#define STORE_GROUP(high_sums, low_sums, sums, format)                                                           \
    {                                                                                                            \
        amx_store(high_sums, sums[0], LINE);                                                                     \
        if (!takes_bytes(format)) amx_store(low_sums, sums[1], LINE);                                            \
    }

/* One panel, by at most 16 tokens. Each stage of a group waits long for the one before it, so a turn of the loop
 * takes four groups, each through another stage. A group before the first wraps around, and so fails its test. */
INLINE void amx_int_tiles(Product *p, int tokens, Format format) {
    const uint64_t groups = pieces(p->width, GROUP);
    const int64_t advance = pieces(bundle_bytes(format) / bundle_groups(format), p->ratio);
    const char *panel = row_of(p->weight, p->first), *x = p->x;
    signed_bytes levels[2][GROUP / 4];
    ints sums[2][2][AMX_ROWS];
    floats totals[AMX_ROWS] = {0};
    ROLLED for (uint64_t turn = 0; turn < groups + 3; turn++) {
        uint64_t group = turn;
        if (group < groups) {
            const char **ahead = p->ahead + group % STREAMS;
            if (advance > LINE) prefetch(*ahead, group_lines(format) + 1, GUESSED.cache);
            else prefetch(*ahead, 1, GUESSED.cache);
            *ahead += advance;
            centre_levels(levels[group % 2], panel, group, format);
        }
        if (--group < groups) {
            const AmxInput *input = (const AmxInput *)(x + group * amx_input_bytes(format));
            if (group % 2) MULTIPLY_GROUP(0, 1, 6, levels[1], input, format)
            else MULTIPLY_GROUP(2, 3, 7, levels[0], input, format)
        }
        if (--group < groups) {
            if (group % 2) STORE_GROUP(0, 1, sums[1], format)
            else STORE_GROUP(2, 3, sums[0], format)
        }
        if (--group < groups) {
            const AmxInput *input = (const AmxInput *)(x + group * amx_input_bytes(format));
            const char *stored = panel + levels_at(group, format) + levels_to_scales(group, format);
            const floats scales = scales_of(stored, 0, format);
            const ints *high = sums[group % 2][0], *low = sums[group % 2][1];
            UNROLLED for (int t = 0; t < AMX_ROWS; t++) {
                if (t % 4 == 0 && t >= tokens) break;
                const ints exact = takes_bytes(format) ? high[t] : high[t] * 256 + low[t];
                totals[t] = fused(__builtin_convertvector(exact, floats), scales * input->scales[t], totals[t]);
            }
        }
    }
    floats results[AMX_ROWS]; /* a loop of unknown length over `totals` would keep them out of the registers */
    UNROLLED for (int t = 0; t < AMX_ROWS; t++) results[t] = totals[t];
    for (int t = 0; t < tokens; t++) store_at(row_of(p->out, t), p->first * PANEL, p->outputs, results[t]);
}

OUTLINE void amx_multiply_ints(Product *p, int tokens) {
    if (p->weight.format == INT8) amx_int_tiles(p, tokens, INT8);
    else if (p->weight.format == INT4) amx_int_tiles(p, tokens, INT4);
    else if (p->weight.format == AFFINE4_32) amx_int_tiles(p, tokens, AFFINE4_32);
    else amx_int_tiles(p, tokens, AFFINE4_128);
}

/* A job is a panel. Meanwhile the next one is fetched, with a part of it in each stream. */
static void amx_int_matmul(Worker *w, Product p, Jobs own) {
    const Product whole = p;
    const int64_t batch = least(p.all_tokens, amx_batch(p.width));
    const int64_t tiles_bytes = pieces(p.width, GROUP) * amx_input_bytes(p.weight.format);
    /* A tile's time goes by its rows, so the batch is shared evenly, in fours. */
    const uint8_t n = pieces(batch, 4 * pieces(batch, AMX_ROWS)) * 4;
    const AmxShapes shapes = {1, {0}, {64, 64, 64, 64, GROUP, GROUP, 64, 64}, {n, n, n, n, n, n, GROUP / 4, GROUP / 4}};

    amx_configure(&shapes);
    for (AmxJob job = {.start = -1}; next_amx_job(w, own, &p, &job);) {
        p.first = job.part, p.ratio = pieces(job.count, n);
        for (int s = 0; s < STREAMS; s++)
            p.ahead[s] = (char *)row_of(p.weight, p.first + 1) + s * p.weight.stride / STREAMS;
        for (int64_t first = 0; first < job.count; first += n) {
            const int64_t tokens = least(n, job.count - first);
            char *tiles = w->scratch + first / n * tiles_bytes;
            if (!job.is_tiled) tile_int_input(tiles, &whole, job.start + first, tokens);
            p.x = tiles, p.out.data = row_of(whole.out, job.start + first);
            amx_multiply_ints(&p, tokens);
        }
    }
    amx_release();
}
