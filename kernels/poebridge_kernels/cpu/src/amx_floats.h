/* A bfloat16 matmul on AMX. It serves even a lone token, since AMX rounds its sums in a way of its own.
 *
 * A tile of weights is 16 rows and 32 columns, as they lie in memory. A tile of input must have a pair of columns in
 * each row and a token in each lane, so it is transposed. The sums have a token in each lane too, and are transposed
 * back. Nothing is prefetched: the hardware follows 32 rows at once, and software only slows it.
 */
#pragma once

INLINE void transpose(floats *v) {
    const ints zip = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    UNROLLED for (int round = 0; round < 4; round++) {
        floats zipped[LANES];
        UNROLLED for (int i = 0; i < LANES; i++)
            zipped[i] = _mm512_permutex2var_ps(v[i / 2], (__m512i)(zip + i % 2 * 8), v[i / 2 + 8]);
        UNROLLED for (int i = 0; i < LANES; i++) v[i] = zipped[i];
    }
}

/* From `prepare_floats`' layout to tiles [tokens / 16, spans]. Lanes past the last token are zero. */
static void tile_float_input(char *out, const float *x, int64_t tokens, int64_t all_tokens, int64_t width) {
    for (int64_t first = 0; first < tokens; first += AMX_ROWS)
        for (int64_t column = 0; column < width; column += SPAN, out += AMX_BYTES) {
            const float *span = x + (column / BLOCK * all_tokens + first) * BLOCK + column % BLOCK;
            floats v[LANES];
            UNROLLED for (int t = 0; t < LANES; t++) v[t] = first + t < tokens ? load(span + t * BLOCK) : (floats){0};
            transpose(v);
            UNROLLED for (int i = 0; i < LANES; i++) store(out + i * LINE, v[i]);
        }
}

/* The tile of weights from this row and column on. At the matrix's edges it is a copy, padded with zeros. */
INLINE Matrix weight_tile(const Product *p, int64_t row, int64_t column, char *padded) {
    if (__builtin_expect(row + AMX_ROWS <= p->outputs && column + SPAN <= p->width, 1))
        return (Matrix){(char *)row_of(p->weight, row) + 2 * column, p->weight.stride, BFLOAT16};
    memset(padded, 0, AMX_BYTES);
    for (int64_t r = 0; r < least(AMX_ROWS, p->outputs - row); r++)
        memcpy(padded + r * LINE, (char *)row_of(p->weight, row + r) + 2 * column, 2 * least(SPAN, p->width - column));
    return (Matrix){padded, LINE, BFLOAT16};
}

/* 32 rows of the weight, by at most 32 tokens. Tiles 0 to 3 are the sums, 4 and 5 the weights, 6 and 7 the input. */
OUTLINE void amx_float_tiles(const Product *p, int64_t row, int64_t tokens) {
    const int64_t apart = pieces(p->width, SPAN) * AMX_BYTES;
    const char *x = p->x;
    _Alignas(LINE) char padded[AMX_BYTES];
    amx_zero(0);
    amx_zero(1);
    amx_zero(2);
    amx_zero(3);
    for (int64_t column = 0; column < p->width; column += SPAN, x += AMX_BYTES) {
        const Matrix upper = weight_tile(p, row, column, padded);
        amx_load(4, upper.data, upper.stride);
        amx_load(6, x, LINE);
        amx_dot(tdpbf16ps, 0, 4, 6);
        const Matrix lower = weight_tile(p, row + AMX_ROWS, column, padded);
        amx_load(5, lower.data, lower.stride);
        amx_dot(tdpbf16ps, 1, 5, 6);
        if (tokens <= AMX_ROWS) continue;
        amx_load(7, x + apart, LINE);
        amx_dot(tdpbf16ps, 2, 4, 7);
        amx_dot(tdpbf16ps, 3, 5, 7);
    }
    floats sums[4][AMX_ROWS];
    amx_store(0, sums[0], LINE);
    amx_store(1, sums[1], LINE);
    amx_store(2, sums[2], LINE);
    amx_store(3, sums[3], LINE);
    ROLLED for (int tile = 0; tile < 4; tile++) {
        const int64_t output = row + tile % 2 * AMX_ROWS, first = tile / 2 * AMX_ROWS;
        if (output >= p->outputs || first >= tokens) continue;
        transpose(sums[tile]);
        for (int64_t t = first; t < least(tokens, first + AMX_ROWS); t++)
            store_at(row_of(p->out, t), output, p->outputs, sums[tile][t - first]);
    }
}

static void amx_float_matmul(Worker *w, Product p, Jobs own) {
    static const AmxShapes shapes = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    const Matrix out = p.out;
    const float *prepared = (const float *)p.x;
    const int64_t side = 2 * AMX_ROWS, tiles_bytes = pieces(p.width, SPAN) * AMX_BYTES;

    amx_configure(&shapes);
    for (AmxJob job = {.start = -1}; next_amx_job(w, own, &p, &job);) {
        const float *x = prepared + job.start * BLOCK;
        if (!job.is_tiled) tile_float_input(w->scratch, x, job.count, p.all_tokens, p.width);
        for (int64_t first = 0; first < job.count; first += side) {
            p.x = w->scratch + first / AMX_ROWS * tiles_bytes, p.out.data = row_of(out, job.start + first);
            amx_float_tiles(&p, job.part * side, least(side, job.count - first));
        }
    }
    amx_release();
}
