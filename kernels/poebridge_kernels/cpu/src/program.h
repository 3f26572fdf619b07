/* The library's interface. Python describes a pass as a list of steps over a table of tensors, and one call
 * runs them all on one team of threads. `program.py` mirrors these types, and says what each step does.
 *
 * Every result is summed in an order that depends only on its own row. So it is the same, bit for bit,
 * whatever the other rows are and however many threads run. That needs -ffp-contract=off.
 */
#pragma once

#include <stdint.h>

/* The assemblers that come with older compilers know no AMX, and only Linux is asked for its use. */
#if defined __x86_64__ && defined __linux__ && (__GNUC__ >= 11 || __clang_major__ >= 11)
#define BUILDS_AMX
#endif

typedef enum {
    FLOAT32, BFLOAT16, FLOAT16, INT8, INT4, AFFINE4_32, AFFINE4_128, LOSSLESS = 8, Q8_0, Q4_0, Q5_0, Q4_K, Q5_K, Q6_K,
} Format;
typedef enum { SILU, GELU, SIGMOID } Activation;
typedef enum {
    EMBED, COPY, UNZIP, BIAS, ADD, SCALE, CAP, NORM, ROTATE, STORE, JOT, GATE, PREPARE, TOP, PACK, MIX, /* by row */
    MATMUL, ATTEND, DELTA_RULE, EXPERTS_IN, EXPERTS_OUT,
} Op;

typedef struct {
    char *data;
    int64_t stride; /* bytes from one row to the next */
    int64_t format;
} Tensor;

typedef struct {
    int64_t tensor; /* its index in the table, or -1 for none */
    int64_t offset; /* in bytes */
} Operand;

/* How a matmul fetches its weights ahead of their use. It changes no result. */
typedef struct {
    int64_t streams;  /* far-apart places in the matrix that are read at once: 1 or 4; or 0, to guess all three */
    int64_t distance; /* in bytes, over all streams */
    int64_t cache;    /* the level that they go to: 1 or 2 */
} Fetching;

typedef struct {
    int64_t op, width, count;
    int64_t key_heads, capacity, window, slides, pooled, causal;
    int64_t centred, activation, value_width, experts, choices, renormalises;
    double eps, scale;
    Operand x, y, out, weight, links, more[5];
    Fetching few, many; /* for up to FEW_ROWS rows, and for more */
} Step;

enum { FEW_ROWS = 3 };

/* One token of a pass. It sees the cache positions from `start` up to `end`. If its own lies past those, it
 * also sees the path that the cache's links trace back from there. */
typedef struct {
    int64_t token, sequence, cache_pos, position, start, end;
    int64_t origin;     /* the first position that a sliding cache holds of its sequence */
    int64_t pool_start; /* where its sequence's positions begin in a pooled cache */
    int64_t journal;    /* its row in a delta rule's journal, or -1 for none */
} Row;

/* One token that a delta rule reads. See `scan.py`. */
typedef struct {
    int64_t sequence, row, parent, source, target;
} Node;

typedef struct {
    const Step *steps;
    const Tensor *tensors;
    const Row *rows; /* only EMBED, ROTATE, STORE, JOT and ATTEND read them */
    int64_t step_count, row_count;
    int64_t threads;
} Pass;

/* Raise it, here and in `program.py`, with any change to these types, to what a step does or to a packed layout. */
enum { INTERFACE = 5 };
int poebridge_interface(void);

/* The name of the i-th best instruction set that this CPU has, or NULL after the last. */
const char *poebridge_instruction_set(int i);

/* Runs a pass on the i-th. Returns 0, or 1 if memory ran out. */
int poebridge_run(int i, const Pass *pass);
