/* bfloat16 weights in 12 bits each, with nothing lost. `lossless.py` describes the layout.
 *
 * A tile decodes its weights in registers. A vector then holds eight columns of four outputs, and eight columns of
 * one token are broadcast to meet it. That is a quad tile turned on its side, so every sum has the same bits.
 */
#pragma once

enum {
    LOSSLESS_PANEL = 8,      /* outputs that are stored together */
    STRIP = 2 * PIECE,       /* columns that are */
    STRIP_BYTES = 3 * LINE,  /* of a panel */
    TABLE_BYTES = 2 * LINE,  /* likewise */
    LOSSLESS_TOKENS = 12,    /* the most in a tile */
    STRIP_SHIFT = 15,        /* of an exception's strip, within its word */
};

INLINE int64_t strips_of(int64_t width) { return pieces(width, SPAN) * SPAN / STRIP; }

INLINE Tiling lossless_tiling(int64_t tokens) { return tiling_of(tokens, LOSSLESS_TOKENS, 1); }

/* Fills a table with a row's 16 commonest high bytes. Each high byte gets its place there, or else 16. */
static void choose_table(uint8_t *table, uint8_t *codes, const uint16_t *row, int64_t width) {
    int32_t counts[256] = {0}, found = 0;
    uint8_t present[256];
    for (int64_t i = 0; i < width; i++) counts[row[i] >> 8]++;
    for (int high = 0; high < 256; high++) present[found] = high, found += counts[high] > 0;
    memset(codes, 16, 256);
    for (int code = 0; code < 16 && found > 0; code++) {
        int best = 0;
        for (int i = 1; i < found; i++) best = counts[present[i]] > counts[present[best]] ? i : best;
        table[code] = present[best], codes[present[best]] = code, present[best] = present[--found];
    }
}

/* If the exceptions do not fit, it still counts them all, so that the caller can try again with more room. */
static void pack_lossless(const Pass *pass, const Step *step, int64_t panel) {
    const Matrix weight = matrix(pass, step->x), packed = matrix(pass, step->out);
    const int64_t strips = strips_of(step->width), rows = least(LOSSLESS_PANEL, step->count - panel * LOSSLESS_PANEL);
    uint8_t *tables = memset(row_of(packed, panel), 0, packed.stride), codes[LOSSLESS_PANEL][256];
    uint8_t *out = tables + packed.stride - strips * STRIP_BYTES;
    uint32_t *words = (uint32_t *)(tables + TABLE_BYTES), count = 0;
    const uint32_t room = (uint32_t *)out - words - 2; /* without the count and the end */
    for (int64_t r = 0; r < rows; r++)
        choose_table(tables + r * 16, codes[r], row_of(weight, panel * LOSSLESS_PANEL + r), step->width);
    for (int64_t strip = 0; strip < strips; strip++, out += STRIP_BYTES)
        for (int64_t r = 0; r < rows; r++) {
            const uint16_t *row = row_of(weight, panel * LOSSLESS_PANEL + r);
            /* Past the row's end, its first weight stands in. It meets only zeros. */
            for (int64_t i = 0, at = r * STRIP; i < STRIP; i++, at++) {
                const uint16_t bits = row[strip * STRIP + i < step->width ? strip * STRIP + i : 0];
                const uint8_t code = codes[r][bits >> 8];
                out[at] = bits & 255, out[2 * LINE + at % LINE] |= (code & 15) << at / LINE * 4;
                if (code == 16 && count++ < room) words[count] = strip << STRIP_SHIFT | at << 8 | bits >> 8;
            }
        }
    words[0] = count, words[least(count, room) + 1] = UINT32_MAX;
}

INLINE void lossless_tiles(Product *p, int tokens) {
    const int64_t strips = strips_of(p->width), pace = pieces(p->weight.stride, strips * p->ratio);
    const int64_t cache = p->fetching.cache;
    for (int64_t panel = p->first; panel < p->first + p->count; panel++) {
        const char *tables = row_of(p->weight, panel), *w = tables + p->weight.stride - strips * STRIP_BYTES;
        const char *x = p->x, *ahead = p->ahead[0];
        const uint32_t *exception = (const uint32_t *)(tables + TABLE_BYTES) + 1;
        floats sums[2][LOSSLESS_TOKENS] = {0};
        ROLLED for (int64_t strip = 0; strip < strips; strip++, w += STRIP_BYTES, ahead += pace) {
            __asm__("" : "+r"(tables)); /* they are loaded anew, since there is no register to keep them in */
            prefetch(ahead, STRIP_BYTES / LINE + 1, cache);
            words highs[2];
            UNROLLED for (int v = 0; v < 2; v++)
                highs[v] = look_up((words)load(tables + v * LINE), (words)load(w + 2 * LINE) >> 4 * v & 0x0F0F0F0F);
            for (; __builtin_expect(*exception >> STRIP_SHIFT == strip, 0); exception++) {
                const uint64_t at = *exception >> 8 & 127, place = 1ull << at % LINE;
                UNROLLED for (uint64_t v = 0; v < 2; v++)
                    highs[v] = with_byte(highs[v], place * (at / LINE == v), *exception);
            }
            UNROLLED for (int piece = 0; piece < 2; piece++) {
                words weights[2];
                __asm__("" : "+r"(w)); /* likewise */
                UNROLLED for (int v = 0; v < 2; v++) weights[v] = zip_bytes((words)load(w + v * LINE), highs[v], piece);
                UNROLLED for (int t = 0; t < tokens; t++, x += 2 * PIECE) {
                    const words values = broadcast_quarter(x);
                    UNROLLED for (int v = 0; v < 2; v++) sums[v][t] = dot_bfloat16(sums[v][t], weights[v], values);
                }
            }
        }
        p->ahead[0] += pieces(p->weight.stride, p->ratio);
        UNROLLED for (int v = 0; v < 2; v++) UNROLLED for (int first = 0; first < tokens; first += 4) {
            const floats *four = sums[v] + first;
            const int64_t row = panel * LOSSLESS_PANEL + v * 4;
            float totals[4][4];
            store(totals, sum_quarters(four[0], four[1], four[2], four[3]));
            for (int64_t r = 0; r < least(4, p->outputs - row); r++)
                UNROLLED for (int t = first; t < least(tokens, first + 4); t++)
                    ((float *)row_of(p->out, t))[row + r] = totals[r][t - first];
        }
    }
}

OUTLINE void multiply_lossless(Product *p, int tokens) { WITH_COUNT(tokens, LOSSLESS_TOKENS, lossless_tiles(p, T)) }
