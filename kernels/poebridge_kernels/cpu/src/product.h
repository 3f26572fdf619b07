/* What the float and the integer tiles share: the part of a matmul that one call computes. */
#pragma once

/* A matrix is cut into units, which are UNIT_ROWS rows, or a panel if it is packed. How a core reads memory fastest
 * depends on its make: Zen 3 is half again as fast in four far-apart streams as in one, Sapphire Rapids a quarter, and
 * Zen 5 the other way round. With four STREAMS, a float unit has a row in each quarter of the matrix, and a call
 * takes a panel from each. */
enum { UNIT_ROWS = 4 };
_Static_assert(STREAMS == 1 || STREAMS == 4, "a unit's rows are adjacent, or one in each stream");

typedef struct {
    Matrix weight;
    int64_t outputs, width;
    int64_t run, first, count; /* the units in each run, and which of them this call takes */
    const char *x;             /* the prepared input, from this call's first token on */
    int64_t all_tokens;
    Matrix out; /* from this call's first token on */
    /* Tiles fetch each stream's memory for later, from `ahead` on: one byte for each `ratio` that they read. */
    const char *ahead[STREAMS];
    int64_t ratio;
} Product;

INLINE Product product_of(const Pass *pass, const Step *step) {
    return (Product){.weight = matrix(pass, step->weight), .outputs = step->count, .width = step->width,
                     .all_tokens = pass->row_count, .out = matrix(pass, step->out)};
}

/* Into the L1 cache, unless several streams would crowd it. */
INLINE void prefetch(const char *p) { __builtin_prefetch(p, 0, STREAMS == 1 ? 3 : 2); }

INLINE int is_packed(Format format) { return format >= INT8; }

/* The rows, or panels, that a unit takes from each stream. */
INLINE int64_t unit_height(Format format) { return is_packed(format) ? 1 : UNIT_ROWS / STREAMS; }

/* Aims the product at some units, for `tiles` calls. Between them they fetch memory from `distance` bytes on, at an
 * even pace. */
INLINE void aim(Product *p, int64_t first, int64_t count, int64_t tiles, int64_t distance) {
    p->first = first, p->count = least(count, p->run - first), p->ratio = tiles;
    for (int s = 0; s < STREAMS; s++)
        p->ahead[s] = (char *)row_of(p->weight, s * p->run + first * unit_height(p->weight.format)) + distance;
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

/* Runs the statement with `T` as a constant equal to n, which lies from 1 to `limit`, at most 8. */
#define WITH_COUNT(n, limit, statement)                                                                          \
    switch (n) {                                                                                                 \
        COUNT_CASE(1, limit, statement) COUNT_CASE(2, limit, statement) COUNT_CASE(3, limit, statement)          \
        COUNT_CASE(4, limit, statement) COUNT_CASE(5, limit, statement) COUNT_CASE(6, limit, statement)          \
        COUNT_CASE(7, limit, statement) COUNT_CASE(8, limit, statement)                                          \
    }
#define COUNT_CASE(value, limit, statement)                                                                      \
    case value:                                                                                                  \
        if (value <= limit) {                                                                                    \
            enum { T = value <= limit ? value : 1 };                                                             \
            statement;                                                                                           \
        }                                                                                                        \
        break;
