/* out = x W^T + bias on AVX2, for bfloat16 or float32, summed in float32.
 *
 * It works on tiles of 3 weight rows by 4 tokens, whose sums fill the registers. A tile's weights come from
 * memory once and then serve all tokens from the cache, while the next tile's are being fetched. So several
 * tokens cost little more than one. A token's result does not depend on the tokens beside it.
 */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <immintrin.h>
#include <stdint.h>
#include <stdlib.h>

#define INLINE static inline __attribute__((always_inline))

enum {
    ROWS = 3,          /* of the weight, in a tile */
    TOKENS = 4,        /* in a tile */
    STEP = 16,         /* columns at a time; the width is a multiple of it */
    BLOCK = 16,        /* tokens for each sweep over the weight, so that they stay in the cache */
    TILES_A_TURN = 32, /* that a thread takes at once */
};

typedef struct {
    const void *x, *weight, *bias;
    void *out;
    Py_ssize_t tokens, rows, width;
    int is_bf16;
} Product;

INLINE float load(const void *from, Py_ssize_t i, int is_bf16) {
    if (!is_bf16) return ((const float *)from)[i];
    union { uint32_t bits; float value; } wide = {(uint32_t)((const uint16_t *)from)[i] << 16};
    return wide.value;
}

/* A bfloat16 is rounded to the nearest, with ties to even. */
INLINE void store(void *to, Py_ssize_t i, float value, int is_bf16) {
    union { float value; uint32_t bits; } wide = {value};
    if (!is_bf16) ((float *)to)[i] = value;
    else if (value != value) ((uint16_t *)to)[i] = 0x7FC0;
    else ((uint16_t *)to)[i] = (wide.bits + 0x7FFF + (wide.bits >> 16 & 1)) >> 16;
}

/* One half of a step's weights, as float32. Those of bfloat16 are the even columns or the odd ones, since
 * each then takes one shift or one mask. */
INLINE __m256 load_half(const char *row, Py_ssize_t column, int half, int is_bf16) {
    if (!is_bf16) return _mm256_loadu_ps((const float *)row + column + 8 * half);
    __m256i pairs = _mm256_loadu_si256((const __m256i *)(row + 2 * column));
    if (!half) return _mm256_castsi256_ps(_mm256_slli_epi32(pairs, 16));
    /* The mask stays in memory: a compiler would give it a register, and spill a tile's sums. */
    static const __v8si HIGH_HALVES = {-65536, -65536, -65536, -65536, -65536, -65536, -65536, -65536};
    __asm__("vpand %1, %0, %0" : "+x"(pairs) : "m"(HIGH_HALVES));
    return _mm256_castsi256_ps(pairs);
}

INLINE float sum_lanes(__m256 lanes) {
    __m128 four = _mm256_castps256_ps128(lanes) + _mm256_extractf128_ps(lanes, 1);
    __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
}

/* Each step fetches `stride` more bytes from `ahead`. `tokens` and `is_bf16` are constants. */
INLINE void tile(const Product *p, const float *x, Py_ssize_t row, Py_ssize_t token, const char *ahead,
                 Py_ssize_t stride, int tokens, int is_bf16) {
    const Py_ssize_t width = p->width, row_bytes = width * (is_bf16 ? 2 : 4);
    const char *weights[ROWS];
    __m256 sums[ROWS][TOKENS] = {0};
    for (int r = 0; r < ROWS; r++) /* rows past the end repeat the first, and are not stored */
        weights[r] = (const char *)p->weight + (row + r < p->rows ? row + r : row) * row_bytes;
    x += token * width;

    for (Py_ssize_t column = 0; column < width; column += STEP, ahead += stride) {
        for (int part = 0, parts = is_bf16 ? 2 : 3; part < parts; part++)
            __builtin_prefetch(ahead + part * stride / parts, 0, 2);
        for (int half = 0; half < 2; half++) {
            __asm__("" : "+r"(column)); /* each half loads its weights anew, for want of registers */
            __m256 w[ROWS];
            for (int r = 0; r < ROWS; r++) w[r] = load_half(weights[r], column, half, is_bf16);
            for (int t = 0; t < tokens; t++) {
                __m256 value = _mm256_load_ps(x + t * width + column + 8 * half);
                __asm__("" : "+x"(value)); /* one load for all three rows */
                for (int r = 0; r < ROWS; r++) sums[r][t] = _mm256_fmadd_ps(w[r], value, sums[r][t]);
            }
        }
    }

    float totals[ROWS][TOKENS];
    for (int r = 0; r < ROWS; r++)
        for (int t = 0; t < tokens; t++) totals[r][t] = sum_lanes(sums[r][t]);
    for (int r = 0; r < ROWS && row + r < p->rows; r++) {
        float bias = p->bias ? load(p->bias, row + r, is_bf16) : 0;
        for (int t = 0; t < tokens; t++)
            store(p->out, (token + t) * p->rows + row + r, totals[r][t] + bias, is_bf16);
    }
}

/* The tiles of three weight rows, for tokens `first` to `end`. They share the fetching of the next three. */
INLINE void tiles(const Product *p, const float *x, Py_ssize_t row, Py_ssize_t first, Py_ssize_t end,
                  int is_bf16) {
    const Py_ssize_t size = is_bf16 ? 2 : 4, count = (end - first + TOKENS - 1) / TOKENS;
    const Py_ssize_t stride = ROWS * STEP * size / count;
    const char *ahead = (const char *)p->weight + (row + ROWS) * p->width * size;
    for (Py_ssize_t token = first; token < end; token += TOKENS, ahead += p->width / STEP * stride) {
        switch (end - token) {
        case 1: tile(p, x, row, token, ahead, stride, 1, is_bf16); break;
        case 2: tile(p, x, row, token, ahead, stride, 2, is_bf16); break;
        case 3: tile(p, x, row, token, ahead, stride, 3, is_bf16); break;
        default: tile(p, x, row, token, ahead, stride, TOKENS, is_bf16);
        }
    }
}

/* `x` gets the tokens as float32, with their columns in `load_half`'s order. */
static void multiply(const Product *p, float *x, int threads) {
    for (Py_ssize_t i = 0; i < p->tokens * p->width; i += STEP)
        for (int half = 0; half < 2; half++)
            _mm256_store_ps(x + i + 8 * half, load_half(p->x, i, half, p->is_bf16));

#pragma omp parallel num_threads(threads)
    for (Py_ssize_t first = 0; first < p->tokens; first += BLOCK) {
        const Py_ssize_t end = first + BLOCK < p->tokens ? first + BLOCK : p->tokens;
#pragma omp for schedule(dynamic, TILES_A_TURN) nowait
        for (Py_ssize_t row = 0; row < p->rows; row += ROWS) {
            if (p->is_bf16) tiles(p, x, row, first, end, 1);
            else tiles(p, x, row, first, end, 0);
        }
    }
}

static PyObject *linear(PyObject *module, PyObject *arguments) {
    Product p;
    Py_ssize_t x, weight, bias, out;
    int threads;
    if (!PyArg_ParseTuple(arguments, "nnnnnnnpi", &x, &weight, &bias, &out, &p.tokens, &p.rows, &p.width,
                          &p.is_bf16, &threads))
        return NULL;
    p.x = (void *)x, p.weight = (void *)weight, p.bias = (void *)bias, p.out = (void *)out;
    float *wide = aligned_alloc(64, p.tokens * p.width * sizeof(float));
    if (!wide) return PyErr_NoMemory();
    Py_BEGIN_ALLOW_THREADS
    multiply(&p, wide, threads);
    Py_END_ALLOW_THREADS
    free(wide);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"linear", linear, METH_VARARGS, "Takes addresses and trusts them; see linear.py."},
    {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "avx2_linear", NULL, 0, methods};

PyMODINIT_FUNC PyInit_avx2_linear(void) { return PyModule_Create(&definition); }
