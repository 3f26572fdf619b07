/* A matmul, cut into jobs of a few weight rows.
 *
 * A job's weights come from memory once, and then serve every token from the cache. Meanwhile the next job's are
 * fetched. So tokens are nearly free until their arithmetic takes as long as reading the weights does.
 */
#pragma once

enum { BATCH_TOKENS = 256 }; /* about the most in a job, so that their input stays in the last cache */

/* No form of input takes more than float32 does, or has more than one token's worth of padding. */
static int64_t prepared_bytes(int64_t tokens, int64_t width) {
    return (tokens + 1) * pieces(width, BLOCK) * BLOCK * sizeof(float);
}

static void prepare(char *prepared, int64_t token, int64_t tokens, const float *x, int64_t width, Format format) {
#define PREPARE_FOR(each, ...) if (format == each) prepare_ints(prepared, token, tokens, x, width, each); else
    EACH_PACKED(PREPARE_FOR)
#ifdef HAS_QUADS
    if (format == BFLOAT16) prepare_pieces(prepared, token, quad_tiling(tokens), x, width);
    else if (format == LOSSLESS) prepare_pieces(prepared, token, lossless_tiling(tokens), x, width);
    else
#endif
    prepare_floats((float *)prepared, token, tokens, x, width, format);
}

/* How one kind of tile cuts a matmul into jobs. */
typedef struct {
    void (*multiply)(Product *, int tokens);
    Tiling tiling;
    int64_t token_bytes; /* in the prepared input, for each token before a tile's own */
    int64_t units;       /* in a job */
    int64_t at_once;     /* the rows or panels of a stream that a lone tile reads side by side */
} Cut;

INLINE Cut int_cut(Product *p) {
    const Format format = p->weight.format;
    p->height = 1, p->run = pieces(p->outputs, p->fetching.streams * PANEL);
    /* A bundle's scales lie behind its levels, but its first group needs them. */
    if (bundle_groups(format) > 1) p->fetching.distance += p->fetching.streams * bundle_bytes(format);
    const int64_t token_bytes = pieces(p->width, GROUP) * input_bytes(format);
    return (Cut){MULTIPLY_INTS, int_tiling(p->all_tokens), token_bytes, 1, 1};
}

INLINE Cut float_cut(Product *p) {
    const int64_t tokens = p->all_tokens;
#ifdef HAS_QUADS
    const int64_t token_bytes = pieces(p->width, SPAN) * LINE;
    if (p->weight.format == BFLOAT16) {
        p->fetching.streams = 1, p->height = QUAD_UNIT, p->run = pieces(p->outputs, QUAD_UNIT);
        return (Cut){multiply_quads, quad_tiling(tokens), token_bytes, 1, quad_height(pieces(tokens, QUAD))};
    }
    if (p->weight.format == LOSSLESS) {
        p->fetching.streams = p->height = 1, p->run = pieces(p->outputs, LOSSLESS_PANEL);
        return (Cut){multiply_lossless, lossless_tiling(tokens), token_bytes, tokens > 2 * LOSSLESS_TOKENS ? 4 : 1, 1};
    }
#endif
    /* With more tokens a job has more rows, so that each block of input is used more often from the L1 cache. */
    const int64_t units = tokens <= 3 ? 1 : tokens <= 16 ? 2 : MOST_UNITS;
    p->height = UNIT_ROWS / p->fetching.streams, p->run = pieces(p->outputs, UNIT_ROWS);
    return (Cut){multiply_floats, tiling_of(tokens, FLOAT_TOKENS, 1), BLOCK * sizeof(float), units, units * p->height};
}

/* It also sets the product's units. */
INLINE Cut cut_of(Product *p) { return is_packed(p->weight.format) ? int_cut(p) : float_cut(p); }

static void vector_matmul(Worker *w, Product p, Jobs own) {
    const char *prepared = p.x;
    const Matrix out = p.out;
    const Cut cut = cut_of(&p);
    const int64_t tiles = cut.tiling.tiles, batches = pieces(p.all_tokens, BATCH_TOKENS);
    const int64_t jobs = pieces(p.run, cut.units);
    /* Fetching begins past all that is in use, unless that is read in order. */
    const int64_t in_use = tiles > 1 ? cut.units * p.height : cut.at_once > 1 ? cut.at_once : 0;
    const int64_t distance = in_use * p.weight.stride + p.fetching.distance / p.fetching.streams;

    for (int64_t job; (job = next_of(w, own)) >= 0;) {
        const int64_t first = tiles * (job / jobs) / batches, end = tiles * (job / jobs + 1) / batches;
        aim(&p, job % jobs * cut.units, cut.units, end - first, distance);
        for (int64_t tile = first; tile < end; tile++) {
            const int64_t start = tile_start(cut.tiling, tile);
            p.x = prepared + start * cut.token_bytes, p.out.data = row_of(out, start);
            cut.multiply(&p, least(tile_start(cut.tiling, tile + 1), p.all_tokens) - start);
        }
    }
}

#ifdef HAS_AMX
INLINE int takes_amx(const Product *p) {
    return p->weight.format == BFLOAT16 || (is_packed(p->weight.format) && p->all_tokens >= AMX_LEAST_TOKENS);
}
#endif

static int64_t jobs_of(Product p) {
#ifdef HAS_AMX
    if (takes_amx(&p)) return pieces(p.all_tokens, amx_batch(p.width)) * amx_parts(&p);
#endif
    const Cut cut = cut_of(&p);
    return pieces(p.all_tokens, BATCH_TOKENS) * pieces(p.run, cut.units);
}

/* Takes jobs for as long as they are its own. */
static void multiply(Worker *w, Product p, Jobs own) {
#ifdef HAS_AMX
    if (takes_amx(&p)) (p.weight.format == BFLOAT16 ? amx_float_matmul : amx_int_matmul)(w, p, own);
    else
#endif
    vector_matmul(w, p, own);
}

static void matmul(Worker *w, const Step *step) {
    const Product p = product_of(w, step, w->pass->row_count);
    const int64_t jobs = jobs_of(p);
    multiply(w, p, (Jobs){0, jobs, jobs});
}
