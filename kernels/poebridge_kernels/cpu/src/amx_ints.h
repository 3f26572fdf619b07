/* A matmul with packed weights on AMX, for many tokens.
 *
 * AMX gives each group's exact sums, and vectors scale them just as `dot_group` does. So the result has the same bits,
 * and the number of tokens can decide which of the two runs. A group's levels already lie as a tile's rows must. AMX
 * multiplies only bytes, so an input of 16 bits is split in two. So is one whose halves meet different scales.
 */
#pragma once

enum { AMX_LEAST_TOKENS = 7 }; /* with fewer, vectors keep up with memory */

typedef uint8_t bytes __attribute__((vector_size(LINE)));

/* One group of 16 tokens' input. It ends with the last field that its format uses. */
typedef struct {
    float scales[AMX_ROWS];
    int8_t first[AMX_ROWS][GROUP]; /* the bytes; or the high ones; or the first half, and then zeros */
    union {
        uint8_t second[AMX_ROWS][GROUP]; /* the low bytes; or zeros, and then the second half */
        float sums[AMX_ROWS];            /* for minima */
    };
} AmxInput;

INLINE int is_split(Format format) { return !takes_bytes(format) || has_halves(format); }

INLINE int64_t amx_input_bytes(Format format) {
    return is_split(format) ? sizeof(AmxInput) : offsetof(AmxInput, sums) + has_minima(format) * sizeof(floats);
}

/* From `prepare_ints`' layout to an `AmxInput` for each group, from token `first` on. Rows past the last are zero. */
static void tile_int_input(char *out, const Product *p, int64_t first, int64_t tokens) {
    const int64_t groups = pieces(p->width, GROUP);
    const Format format = p->weight.format;
    Places places[AMX_ROWS];
    for (int64_t t = 0; t < tokens; t++) places[t] = places_of(int_tiling(p->all_tokens), first + t, groups);
    for (int64_t group = 0; group < groups; group++, out += amx_input_bytes(format)) {
        AmxInput *to = tokens < AMX_ROWS || has_halves(format) ? memset(out, 0, amx_input_bytes(format)) : out;
        for (int64_t t = 0; t < tokens; t++) {
            const Input *from = input_at(p->x, places[t].first + group * places[t].apart, format);
            to->scales[t] = from->scale;
            if (has_minima(format)) to->sums[t] = float_of(from->levels[EXTRA]);
            if (has_halves(format)) {
                memcpy(to->first[t], from->levels, GROUP / 2);
                memcpy(to->second[t] + GROUP / 2, from->levels + GROUP / 8, GROUP / 2);
                continue;
            }
            if (takes_bytes(format)) {
                memcpy(to->first[t], from->levels, GROUP);
                continue;
            }
            int16_t shorts[GROUP], levels[GROUP];
            memcpy(shorts, from->levels, sizeof shorts);
            ROLLED for (int j = 0; j < GROUP / 2; j++)
                levels[2 * j] = shorts[j], levels[2 * j + 1] = shorts[GROUP / 2 + j];
            ROLLED for (int j = 0; j < GROUP; j++) to->first[t][j] = levels[j] >> 8, to->second[t][j] = levels[j] & 255;
        }
    }
}

/* A group's levels less their centres or zero points, in the order of their inputs. */
INLINE void centre_levels(bytes *out, const char *panel, uint64_t group, Format format) {
    const char *w = panel + levels_at(group, format);
    words zeros = centre_of(format) + (words){0};
    if (is_affine(format)) zeros = affine_zeros_of(w + levels_to_scales(group, format), 0);
    zeros *= 0x01010101;
    UNROLLED for (int i = 0; i < GROUP / 4; i++) out[i] = (bytes)four_levels(w, i, 0, format) - (bytes)zeros;
}

/* Tiles 4 and 5 hold the input. The others are named here, since even and odd groups have their own. */
#define MULTIPLY_GROUP(first_sums, second_sums, weights, levels, input, format)                                  \
    {                                                                                                            \
        amx_zero(first_sums);                                                                                    \
        amx_load(weights, levels, LINE);                                                                         \
        amx_load(4, input->first, GROUP);                                                                        \
        amx_dot(tdpbssd, first_sums, 4, weights);                                                                \
        if (is_split(format)) {                                                                                  \
            amx_zero(second_sums);                                                                               \
            amx_load(5, input->second, GROUP);                                                                   \
            if (has_halves(format)) amx_dot(tdpbssd, second_sums, 5, weights);                                   \
            else amx_dot(tdpbusd, second_sums, 5, weights);                                                      \
        }                                                                                                        \
    }

#define STORE_GROUP(first_sums, second_sums, sums, format)                                                       \
    {                                                                                                            \
        amx_store(first_sums, sums[0], LINE);                                                                    \
        if (is_split(format)) amx_store(second_sums, sums[1], LINE);                                             \
    }

/* One panel, by at most 16 tokens. Each stage of a group waits long for the one before it, so a turn of the loop
 * takes four groups, each through another stage. A group before the first wraps around, and so fails its test. */
INLINE void amx_int_tiles(Product *p, int tokens, Format format) {
    const uint64_t groups = pieces(p->width, GROUP);
    const int64_t advance = pieces(bundle_bytes(format) / bundle_groups(format), p->ratio);
    const char *panel = row_of(p->weight, p->first), *x = p->x;
    bytes levels[2][GROUP / 4];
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
            const floats scales = scales_of(stored, group, 0, 0, format), later = scales_of(stored, group, 1, 0, format);
            const floats centres = centre_weights(stored, group, 0, format);
            const ints *first = sums[group % 2][0], *second = sums[group % 2][1];
            UNROLLED for (int t = 0; t < AMX_ROWS; t++) {
                if (t % 4 == 0 && t >= tokens) break;
                const ints exact = takes_bytes(format) ? first[t] : first[t] * 256 + second[t];
                totals[t] = fused(__builtin_convertvector(exact, floats), scales * input->scales[t], totals[t]);
                if (has_halves(format))
                    totals[t] = fused(__builtin_convertvector(second[t], floats), later * input->scales[t], totals[t]);
                if (has_minima(format)) totals[t] = fused(centres, spread(input->sums[t]), totals[t]);
            }
        }
    }
    floats results[AMX_ROWS]; /* a loop of unknown length over `totals` would keep them out of the registers */
    UNROLLED for (int t = 0; t < AMX_ROWS; t++) results[t] = totals[t];
    for (int t = 0; t < tokens; t++) store_at(row_of(p->out, t), p->first * PANEL, p->outputs, results[t]);
}

OUTLINE void amx_multiply_ints(Product *p, int tokens) {
#define AMX_TILES_OF(each, ...) if (p->weight.format == each) amx_int_tiles(p, tokens, each);
    EACH_PACKED(AMX_TILES_OF)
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
