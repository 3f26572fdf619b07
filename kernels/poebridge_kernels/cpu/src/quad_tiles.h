/* A bfloat16 matmul on AVX-512's dot product of pairs, with the weight as transformers lays it out.
 *
 * A vector holds eight columns of four tokens, which is called a quad here. Eight columns of one weight row are
 * broadcast to meet it, which costs only a load. So a tile takes up to 16 tokens at once, and reads each weight once.
 * It also uses each vector of input for many rows, so the input need not fit the L1 cache.
 */
#pragma once

enum {
    QUAD = 4,         /* tokens in a vector */
    PIECE = 8,        /* columns in it */
    MOST_QUADS = 4,   /* in a tile */
    QUAD_UNIT = 24,   /* rows in a unit, which every tile's height divides */
    MOST_HEIGHT = 8,
};

INLINE Tiling quad_tiling(int64_t tokens) { return tiling_of(tokens, MOST_QUADS * QUAD, QUAD); }

/* The rows in a tile. Memory is read fastest in few rows, but the input's loads are shared by many. */
INLINE int quad_height(int64_t quads) { return quads == 1 ? 4 : quads < MOST_QUADS ? MOST_HEIGHT : 6; }

/* The prepared input is [tiles, pieces, tokens, PIECE], with zeros up to a whole span. Nothing writes the room of the
 * tokens that fill the last quad: they have lanes of their own, whose sums are dropped. */
static void prepare_pieces(char *prepared, int64_t token, Tiling tiling, const float *x, int64_t width) {
    const Places places = places_of(tiling, token, pieces(width, SPAN) * SPAN / PIECE);
    for (int64_t column = 0, place = places.first; column < width; column += SPAN) {
        float rounded[SPAN];
        arrange(rounded, x + column, least(SPAN, width - column), BFLOAT16);
        UNROLLED for (int i = 0; i < SPAN / PIECE; i++, place += places.apart)
            memcpy(prepared + place * 2 * PIECE, rounded + i * PIECE / 2, 2 * PIECE);
    }
}

/* Adds the span at byte `at` of the rows w to sums [quads, MOST_HEIGHT]. */
INLINE void dot_quads(floats *sums, const char *const *w, int64_t at, const char *x, int quads) {
    __asm__("" : "+r"(at)); /* or the compiler keeps a pointer for each piece of each row */
    UNROLLED for (int piece = 0; piece < SPAN / PIECE; piece++) {
        words values[MOST_QUADS];
        UNROLLED for (int q = 0; q < quads; q++) values[q] = (words)load(x + (piece * quads + q) * LINE);
        UNROLLED for (int r = 0; r < quad_height(quads); r++) {
            const words weights = broadcast_quarter(w[r] + at + piece * 2 * PIECE);
            UNROLLED for (int q = 0; q < quads; q++)
                sums[q * MOST_HEIGHT + r] = dot_bfloat16(sums[q * MOST_HEIGHT + r], weights, values[q]);
        }
    }
}

INLINE void quad_tiles(Product *p, int tokens, int quads) {
    const int height = quad_height(quads);
    const int64_t pace = pieces(height * LINE, p->ratio), cache = p->fetching.cache, whole = p->width / SPAN * LINE;
    const int64_t end = least((p->first + p->count) * QUAD_UNIT, p->outputs);
    for (int64_t row = p->first * QUAD_UNIT; row < end; row += height) {
        const int64_t rows = least(height, end - row);
        const char *w[MOST_HEIGHT], *x = p->x, *ahead = p->ahead[0]; /* rows past the end repeat the last */
        UNROLLED for (int r = 0; r < height; r++) w[r] = row_of(p->weight, row + least(r, rows - 1));
        floats sums[MOST_QUADS * MOST_HEIGHT] = {0};
        ROLLED for (int64_t at = 0; at < whole; at += LINE, x += QUAD * quads * LINE, ahead += pace) {
            prefetch(ahead, height, cache);
            dot_quads(sums, w, at, x, quads);
        }
        p->ahead[0] = ahead;
        if (__builtin_expect(p->width % SPAN, 0)) {
            words padded[MOST_HEIGHT];
            UNROLLED for (int r = 0; r < height; r++)
                padded[r] = load_halves(w[r] + whole, p->width % SPAN), w[r] = (char *)(padded + r);
            dot_quads(sums, w, 0, x, quads);
        }
        UNROLLED for (int q = 0; q < quads; q++) UNROLLED for (int r = 0; r < height; r += 4) {
            const floats *four = sums + q * MOST_HEIGHT + r;
            float totals[QUAD][4];
            store(totals, sum_quarters(four[0], four[1], four[2], four[3]));
            UNROLLED for (int t = 0; t < QUAD; t++) {
                if (q * QUAD + t >= tokens) break;
                float *out = (float *)row_of(p->out, q * QUAD + t) + row + r;
                UNROLLED for (int i = 0; i < least(4, height - r); i++)
                    if (rows == height || r + i < rows) out[i] = totals[t][i];
            }
        }
    }
}

OUTLINE void multiply_quads(Product *p, int tokens) {
    WITH_COUNT(pieces(tokens, QUAD), MOST_QUADS, quad_tiles(p, tokens, T))
}
