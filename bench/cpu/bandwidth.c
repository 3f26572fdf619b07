/* Prints the bytes a second at which this many threads read memory, in the best of a few patterns. */

#include <omp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef uint64_t half_line __attribute__((vector_size(32)));
enum { BYTES = 1 << 30, AHEAD = 32 };

int main(int argc, char **argv) {
    half_line *memory = aligned_alloc(64, BYTES);
    if (argc != 2 || !memory) return 1;
    memset(memory, 1, BYTES);
    const int threads = atoi(argv[1]);
    double best = 0;
    uint64_t checksum = 0;
    for (int trial = 0; trial < 12; trial++) {
        const long streams = 1 << trial % 4, length = BYTES / sizeof *memory / threads / streams / 2 * 2 - 2 * AHEAD;
        const double began = omp_get_wtime();
#pragma omp parallel for num_threads(threads) reduction(^ : checksum)
        for (int thread = 0; thread < threads; thread++) {
            const half_line *own = memory + thread * streams * length;
            half_line even = {0}, odd = {0};
            for (long i = 0; i < length; i += 2)
                for (const half_line *p = own + i; p < own + streams * length; p += length) {
                    __builtin_prefetch(p + AHEAD);
                    even ^= p[0], odd ^= p[1];
                }
            for (int lane = 0; lane < 4; lane++) checksum ^= even[lane] ^ odd[lane];
        }
        const double rate = threads * streams * length * sizeof *memory / (omp_get_wtime() - began);
        best = rate > best ? rate : best;
    }
    printf("%.0f\n", best);
    return checksum == 1; /* so that the reads are needed; they cancel out */
}
