/* What the float and the integer matmuls on AMX share. In both, each thread first copies a batch of tokens into its
 * scratch, in the form of tiles. It then multiplies that batch by each of its jobs' weights. */
#pragma once

enum {
    AMX_ROWS = 16,
    AMX_BYTES = AMX_ROWS * LINE,
    AMX_BATCH_BYTES = 1 << 20, /* half of the L2 cache */
};
_Static_assert(LANES == 16 && (int)SPAN == GROUP, "a vector is a tile's row, and a tile takes a span or a group");

typedef struct {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} AmxShapes;

/* The most tokens in a batch: from 2 to 16 tiles of them. */
static int64_t amx_batch(int64_t width) {
    return 2 * AMX_ROWS * least(8, most(1, AMX_BATCH_BYTES / (2 * AMX_BYTES) / most(1, pieces(width, SPAN))));
}

/* One part of the weight, by one batch of tokens. A thread begins with `start` at -1. */
typedef struct {
    int64_t part, start, count;
    int is_tiled; /* the thread's last job had the same batch, so its scratch holds that already */
} AmxJob;

/* A part is a panel, or two tiles of float rows. */
INLINE int64_t amx_parts(const Product *p) {
    return pieces(p->outputs, is_packed(p->weight.format) ? PANEL : 2 * AMX_ROWS);
}

/* Replaces a thread's job with its next one. Returns 0 if none is left. */
INLINE int next_amx_job(Worker *w, Jobs own, const Product *p, AmxJob *job) {
    const int64_t tokens = p->all_tokens, parts = amx_parts(p), batch = amx_batch(p->width), next = next_of(w, own);
    if (next < 0) return 0;
    const int64_t start = next / parts * batch;
    *job = (AmxJob){next % parts, start, least(batch, tokens - start), start == job->start};
    return 1;
}

/* Each tile of input has room for a line of scales. */
static int64_t amx_scratch_bytes(int64_t tokens, int64_t width) {
    return pieces(least(tokens, amx_batch(width)), AMX_ROWS) * pieces(width, SPAN) * (AMX_BYTES + LINE);
}
