/* A matmul, cut into jobs of a few weight rows.
 *
 * A job's weights come from memory once, and then serve every token from the cache. Meanwhile the next job's are
 * fetched. So tokens are nearly free until their arithmetic takes as long as reading the weights does.
 */
#pragma once

enum {
    BATCH_TOKENS = 256,    /* the most in a job, so that their input stays in the last cache */
    NEAR = 4096 / STREAMS, /* bytes that a stream is fetched ahead, if it is read once, and in order */
};

static int64_t prepared_bytes(int64_t width) { return pieces(width, BLOCK) * BLOCK * sizeof(float); }

static void prepare(const Worker *w, const Step *step, int64_t token) {
    const float *x = row_of(matrix(w->pass, step->x), token);
    const Format format = matrix(w->pass, step->weight).format;
    Input *inputs = (Input *)w->prepared + token * pieces(step->width, GROUP);
    if (format == INT8) prepare_ints(inputs, x, step->width, INT8);
    else if (format == INT4) prepare_ints(inputs, x, step->width, INT4);
    else if (is_affine(format)) prepare_ints(inputs, x, step->width, AFFINE4_32);
    else prepare_floats((float *)w->prepared, token, w->pass->row_count, x, step->width, format);
}

static void vector_matmul(Worker *w, const Step *step) {
    Product p = product_of(w->pass, step);
    const Matrix weight = p.weight, out = p.out;
    const int packed = is_packed(weight.format);
    const int64_t tokens = w->pass->row_count, batches = pieces(tokens, BATCH_TOKENS);
    const int64_t token_bytes = packed ? pieces(step->width, GROUP) * sizeof(Input) : BLOCK * sizeof(float);
    /* With more tokens a job has more rows, so that each block of input is used more often from the L1 cache. */
    const int64_t units = packed || tokens <= 3 ? 1 : tokens <= 16 ? 2 : MOST_UNITS;
    p.run = pieces(p.outputs, packed ? STREAMS * PANEL : UNIT_ROWS);
    const int64_t jobs = pieces(p.run, units), height = units * unit_height(weight.format);
    /* A bundle's scales lie behind its levels, but its first group needs them. */
    const int64_t near = NEAR + (weight.format == AFFINE4_128 ? bundle_bytes(AFFINE4_128) : 0);

    for (int64_t job; (job = next_job(w, batches * jobs)) >= 0;) {
        const int64_t start = tokens * (job / jobs) / batches, count = tokens * (job / jobs + 1) / batches - start;
        const int64_t tiles = pieces(count, packed ? INT_TOKENS : FLOAT_TOKENS);
        aim(&p, job % jobs * units, units, tiles, tiles == 1 && height == 1 ? near : height * weight.stride);
        for (int64_t tile = 0, first = start, end; tile < tiles; tile++, first = end) {
            end = start + count * (tile + 1) / tiles;
            p.x = w->prepared + first * token_bytes, p.out.data = row_of(out, first);
            if (weight.format == AFFINE4_32) multiply_affine_32(&p, end - first);
            else if (weight.format == AFFINE4_128) multiply_affine_128(&p, end - first);
            else (packed ? multiply_ints : multiply_floats)(&p, end - first);
        }
    }
}

static void matmul(Worker *w, const Step *step) {
#ifdef HAS_AMX
    const Format format = matrix(w->pass, step->weight).format;
    if (format == BFLOAT16) amx_float_matmul(w, step);
    else if (is_packed(format) && w->pass->row_count >= AMX_LEAST_TOKENS) amx_int_matmul(w, step);
    else vector_matmul(w, step);
#else
    vector_matmul(w, step);
#endif
}
