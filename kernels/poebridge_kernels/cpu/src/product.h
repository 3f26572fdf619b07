/* What the float and the integer tiles share: the part of a matmul that one call computes. */
#pragma once

/* A matrix is cut into units, which are UNIT_ROWS rows, or a panel if it is packed. With four streams, a float unit
 * has a row in each quarter of the matrix, and a call takes a panel from each. */
enum { UNIT_ROWS = 4, MOST_STREAMS = 4 };

/* For attention, and for a matmul whose choices were not timed. Several streams would crowd the L1 cache. */
static const Fetching GUESSED = {STREAMS, 4096, STREAMS == 1 ? 1 : 2};

typedef struct {
    Matrix weight;
    int64_t outputs, width;
    int64_t height;            /* the rows or panels that a unit takes from each stream */
    int64_t run, first, count; /* the units in each stream's run, and which of them this call takes */
    const char *x;             /* the prepared input, from this call's first token on */
    int64_t all_tokens;
    Matrix out; /* from this call's first token on */
    /* Tiles fetch each stream's memory for later, from `ahead` on: one byte for each `ratio` that they read. */
    Fetching fetching;
    const char *ahead[MOST_STREAMS];
    int64_t ratio;
} Product;

INLINE Product product_of(const Worker *w, const Step *step, int64_t tokens) {
    const Fetching given = tokens <= FEW_ROWS ? step->few : step->many;
    return (Product){.weight = matrix(w->pass, step->weight), .outputs = step->count, .width = step->width,
                     .x = w->prepared, .all_tokens = tokens, .out = matrix(w->pass, step->out),
                     .fetching = given.streams ? given : GUESSED};
}

/* Fetches n lines. The level of the cache is part of the instruction. */
INLINE void prefetch(const char *p, int n, int64_t cache) {
    if (cache == 1) UNROLLED for (int i = 0; i < n; i++) __builtin_prefetch(p + i * LINE, 0, 3);
    else UNROLLED for (int i = 0; i < n; i++) __builtin_prefetch(p + i * LINE, 0, 2);
}

/* Aims the product at some units, for `tiles` calls. Between them they fetch memory from `distance` bytes on, at an
 * even pace. */
INLINE void aim(Product *p, int64_t first, int64_t count, int64_t tiles, int64_t distance) {
    p->first = first, p->count = least(count, p->run - first), p->ratio = tiles;
    for (int s = 0; s < p->fetching.streams; s++)
        p->ahead[s] = (char *)row_of(p->weight, s * p->run + first * p->height) + distance;
}

/* A pass's tokens are shared evenly among `tiles` tiles, in multiples of `step`. */
typedef struct {
    int64_t tokens, step, tiles;
} Tiling;

INLINE Tiling tiling_of(int64_t tokens, int64_t most_in_a_tile, int64_t step) {
    return (Tiling){tokens, step, pieces(tokens, most_in_a_tile)};
}

/* The last tile may end past the last token. */
INLINE int64_t tile_start(Tiling t, int64_t tile) { return pieces(t.tokens, t.step) * tile / t.tiles * t.step; }

/* In an input of [tiles, parts, the tile's tokens]: where a token's first part lies, and how far apart its parts do. */
typedef struct {
    int64_t first, apart;
} Places;

INLINE Places places_of(Tiling t, int64_t token, int64_t parts) {
    const int64_t tile = ((token / t.step + 1) * t.tiles - 1) / pieces(t.tokens, t.step), start = tile_start(t, tile);
    return (Places){start * parts + token - start, tile_start(t, tile + 1) - start};
}

/* Runs the statement with `F` as a constant equal to this float format. */
#define WITH_FLOAT_FORMAT(format, statement)                                                                     \
    if (format == BFLOAT16) {                                                                                    \
        const Format F = BFLOAT16;                                                                               \
        statement                                                                                                \
    } else if (format == FLOAT16) {                                                                              \
        const Format F = FLOAT16;                                                                                \
        statement                                                                                                \
    } else {                                                                                                     \
        const Format F = FLOAT32;                                                                                \
        statement                                                                                                \
    }

/* Runs the statement with `T` as a constant equal to n, which lies from 1 to `limit`, at most 12. */
#define WITH_COUNT(n, limit, statement)                                                                          \
    switch (n) {                                                                                                 \
        COUNT_CASE(1, limit, statement) COUNT_CASE(2, limit, statement) COUNT_CASE(3, limit, statement)          \
        COUNT_CASE(4, limit, statement) COUNT_CASE(5, limit, statement) COUNT_CASE(6, limit, statement)          \
        COUNT_CASE(7, limit, statement) COUNT_CASE(8, limit, statement) COUNT_CASE(9, limit, statement)          \
        COUNT_CASE(10, limit, statement) COUNT_CASE(11, limit, statement) COUNT_CASE(12, limit, statement)       \
    }
#define COUNT_CASE(value, limit, statement)                                                                      \
    case value:                                                                                                  \
        if (value <= limit) {                                                                                    \
            enum { T = value <= limit ? value : 1 };                                                             \
            statement;                                                                                           \
        }                                                                                                        \
        break;
