/* What the float and the integer tiles share: the part of a matmul that one call computes. */
#pragma once

/* A core reads memory about half again as fast in four long streams as in one. So a matrix is cut into four runs of
 * units, which are its rows, or its panels if it is packed. A call takes a few units from each run. */
enum { STREAMS = 4 };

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

INLINE void prefetch(const char *p) { __builtin_prefetch(p, 0, 2); }

/* Aims the product at some units, for `tiles` calls. One call fetches what it will soon read itself. Several read
 * their weights from the cache, and between them fetch the next units at an even pace. */
INLINE void aim(Product *p, int64_t first, int64_t count, int64_t tiles, int64_t distance) {
    p->first = first, p->count = least(count, p->run - first), p->ratio = tiles;
    for (int s = 0; s < STREAMS; s++) p->ahead[s] = (char *)row_of(p->weight, s * p->run + first) + distance;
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
