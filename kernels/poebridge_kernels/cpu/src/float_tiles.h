/* Dot products of a few tokens with the rows of a float matrix, as transformers lays it out.
 *
 * A tile keeps one vector of sums for each pair of a row and a token, and adds its lanes up at the end. Wide rows
 * go a block of columns at a time, so that the tokens stay in the L1 cache. The sums are carried from block to
 * block, which leaves their order as it is.
 */
#pragma once

enum {
    FLOAT_TOKENS = 6, /* the most in a tile */
    BLOCK = LANES < 16 ? 256 : 512, /* columns */
    MOST_UNITS = 8,  /* in one call, if rows are wider than a block */
};

/* Writes n values in the order and type that `dot_span` takes, and zeros up to a whole span. */
INLINE void arrange(float *restrict out, const float *restrict x, int64_t n, Format format) {
    for (int64_t i = 0; i < n; i += SPAN, out += SPAN) {
        float padded[SPAN];
        const float *span = x + i;
        if (i + SPAN > n) span = memcpy(memset(padded, 0, sizeof padded), span, (n - i) * sizeof *x);
        if (format != BFLOAT16) {
            memcpy(out, span, sizeof padded);
            continue;
        }
#ifdef HAS_BFLOAT16_DOT
        uint16_t rounded[SPAN];
        for (int j = 0; j < SPAN; j++) rounded[j] = to_bfloat16(span[j]);
        memcpy(out, rounded, sizeof rounded);
#else
        ROLLED for (int j = 0; j < LANES; j++) out[j] = span[2 * j], out[LANES + j] = span[2 * j + 1];
#endif
    }
}

/* The prepared input is [blocks, tokens, BLOCK]. */
static void prepare_floats(float *prepared, int64_t token, int64_t tokens, const float *x, int64_t width,
                           Format format) {
    for (int64_t column = 0; column < width; column += BLOCK)
        arrange(prepared + column * tokens + token * BLOCK, x + column, least(BLOCK, width - column), format);
}

/* Sum t * rows + r belongs to token t and row r. `rows`, `tokens` and `format` are constants in all that follows. */
INLINE void dot_span(floats *sums, const char *const *w, int64_t at, const float *x, int rows, int tokens,
                     Format format) {
#ifdef HAS_BFLOAT16_DOT
    if (format == BFLOAT16) {
        UNROLLED for (int t = 0; t < tokens; t++) UNROLLED for (int r = 0; r < rows; r++) sums[t * rows + r] =
            dot_bfloat16(sums[t * rows + r], (words)load(w[r] + at), (words)load(x + t * BLOCK));
        return;
    }
#endif
    UNROLLED for (int half = 0; half < 2; half++) {
        __asm__("" : "+r"(at)); /* each half loads its weights anew: there is no register to keep them in */
        /* The shorter side of the tile stays in registers, while the other passes through one. */
        floats weights[4], values[FLOAT_TOKENS];
        UNROLLED for (int i = 0; i < rows * tokens; i++) {
            const int r = tokens < rows ? i / tokens : i % rows, t = tokens < rows ? i % tokens : i / rows;
            if (t == 0) weights[r] = load_half(w[r] + at, half, format);
            if (r == 0) values[t] = load(x + t * BLOCK + half * LANES);
            sums[t * rows + r] = fused(weights[r], values[t], sums[t * rows + r]);
        }
    }
}

INLINE void float_tiles(Product *p, int tokens, Format format) {
    const int rows = tokens <= TALL_TOKENS ? UNIT_ROWS : 2;
    const int64_t span_bytes = SPAN * bytes_of(format), gap = pieces(span_bytes, p->ratio);
    const int64_t is_lone = p->fetching.streams == 1, apart = is_lone ? 1 : p->run; /* a unit's rows */
    const int64_t pace = is_lone ? rows * gap : gap, cache = p->fetching.cache;
    floats carried[MOST_UNITS * UNIT_ROWS * FLOAT_TOKENS];

    for (int64_t column = 0; column < p->width; column += BLOCK) {
        const int64_t columns = least(BLOCK, p->width - column), whole = columns / SPAN * span_bytes;
        for (int64_t i = 0; i < p->count * UNIT_ROWS; i += rows) {
            const int64_t row = (p->first + i / UNIT_ROWS) * p->height + i % UNIT_ROWS * apart;
            if (row >= p->outputs) continue;
            const char *w[UNIT_ROWS], *ahead[UNIT_ROWS]; /* rows past the end repeat the last, and are not stored */
            UNROLLED for (int r = 0; r < rows; r++) {
                w[r] = (char *)row_of(p->weight, least(row + r * apart, p->outputs - 1)) + column * bytes_of(format);
                ahead[r] = is_lone ? p->ahead[0] + r * gap : p->ahead[(i + r) % MOST_STREAMS];
            }
            floats sums[4 * FLOAT_TOKENS] = {0};
            if (column > 0) UNROLLED for (int j = 0; j < rows * tokens; j++) sums[j] = carried[i * tokens + j];

            const float *x = (const float *)p->x + column * p->all_tokens;
            int64_t fetched = 0;
            ROLLED for (int64_t at = 0; at < whole; at += span_bytes, x += SPAN, fetched += pace) {
                UNROLLED for (int r = 0; r < rows; r++) prefetch(ahead[r] + fetched, pieces(span_bytes, LINE), cache);
                dot_span(sums, w, at, x, rows, tokens, format);
            }
            if (is_lone) p->ahead[0] += fetched;
            else UNROLLED for (int r = 0; r < rows; r++) p->ahead[(i + r) % MOST_STREAMS] += fetched;
            if (__builtin_expect(columns % SPAN, 0)) {
                char padded[4][SPAN * sizeof(float)] = {0};
                for (int64_t j = 0; j < columns % SPAN * bytes_of(format); j++)
                    UNROLLED for (int r = 0; r < rows; r++) padded[r][j] = w[r][whole + j];
                const char *tails[] = {padded[0], padded[1], padded[2], padded[3]};
                dot_span(sums, tails, 0, x, rows, tokens, format);
            }

            if (column + BLOCK < p->width) {
                UNROLLED for (int j = 0; j < rows * tokens; j++) carried[i * tokens + j] = sums[j];
                continue;
            }
            float totals[4 * FLOAT_TOKENS];
            UNROLLED for (int j = 0; j < rows * tokens; j += 4) {
                const four_floats four = sum_four(sums[j], sums[j + 1], sums[j + 2], sums[j + 3]);
                memcpy(totals + j, &four, sizeof four);
            }
            UNROLLED for (int r = 0; r < rows; r++)
                if (row + r * apart < p->outputs) UNROLLED for (int t = 0; t < tokens; t++)
                    ((float *)row_of(p->out, t))[row + r * apart] = totals[t * rows + r];
        }
    }
}

/* For at most FLOAT_TOKENS tokens. */
OUTLINE void multiply_floats(Product *p, int tokens) {
    WITH_FLOAT_FORMAT(p->weight.format, WITH_COUNT(tokens, FLOAT_TOKENS, float_tiles(p, T, F)))
}
