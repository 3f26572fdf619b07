/* AMX's primitives in plain C. Like the hardware, they stop at a tile that is not configured, or has the wrong shape. */

#include <assert.h>
#include <stdint.h>
#include <string.h>

static _Thread_local struct {
    int rows, bytes;
    uint8_t data[16][64];
} tiles[8];

static inline void amx_release(void) { memset(tiles, 0, sizeof tiles); }

static inline void amx_configure(const void *shapes) {
    const uint8_t *bytes = shapes;
    assert(bytes[0] == 1);
    amx_release();
    for (int t = 0; t < 8; t++) {
        tiles[t].bytes = bytes[16 + 2 * t], tiles[t].rows = bytes[48 + t];
        assert(tiles[t].bytes <= 64 && tiles[t].rows <= 16);
    }
}

static inline void amx_zero(int t) {
    assert(tiles[t].rows);
    memset(tiles[t].data, 0, sizeof tiles[t].data);
}

static inline void amx_load(int t, const void *p, int64_t stride) {
    amx_zero(t);
    for (int r = 0; r < tiles[t].rows; r++) memcpy(tiles[t].data[r], (const char *)p + r * stride, tiles[t].bytes);
}

static inline void amx_store(int t, void *p, int64_t stride) {
    assert(tiles[t].rows);
    for (int r = 0; r < tiles[t].rows; r++) memcpy((char *)p + r * stride, tiles[t].data[r], tiles[t].bytes);
}

typedef union {
    uint32_t bits;
    float value;
} Element;

static inline float widened(const uint8_t *p) { return (Element){(uint32_t)p[1] << 24 | p[0] << 16}.value; }

static inline void tdpbf16ps(Element *sum, const uint8_t *a, const uint8_t *b) {
    sum->value += widened(a) * widened(b) + widened(a + 2) * widened(b + 2);
}

static inline void tdpbssd(Element *sum, const uint8_t *a, const uint8_t *b) {
    for (int i = 0; i < 4; i++) sum->bits += (int8_t)a[i] * (int8_t)b[i];
}

static inline void tdpbusd(Element *sum, const uint8_t *a, const uint8_t *b) {
    for (int i = 0; i < 4; i++) sum->bits += a[i] * (int8_t)b[i];
}

static inline void amx_dot(void add(Element *, const uint8_t *, const uint8_t *), int sums, int a, int b) {
    assert(tiles[sums].rows && tiles[sums].rows == tiles[a].rows);
    assert(tiles[sums].bytes == tiles[b].bytes && tiles[a].bytes == 4 * tiles[b].rows);
    for (int m = 0; m < tiles[sums].rows; m++) {
        Element row[16];
        memcpy(row, tiles[sums].data[m], sizeof row);
        for (int k = 0; k < tiles[b].rows; k++)
            for (int n = 0; n < tiles[sums].bytes / 4; n++)
                add(row + n, tiles[a].data[m] + 4 * k, tiles[b].data[k] + 4 * n);
        memcpy(tiles[sums].data[m], row, sizeof row);
    }
}
