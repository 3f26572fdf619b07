/* Prints how often a second this many threads can run one x86 INSTRUCTION, on registers of one KIND. */

#include <omp.h>
#include <stdio.h>
#include <stdlib.h>

#define ONE(sum) INSTRUCTION " %%" KIND "14, %%" KIND "15, %%" KIND #sum "\n"
enum { SUMS = 14, TURNS = 10000000 };

int main(int argc, char **argv) {
    if (argc != 2) return 1;
    double rate = 0;
#pragma omp parallel num_threads(atoi(argv[1])) reduction(+ : rate)
    {
        const double began = omp_get_wtime();
        __asm__ volatile("vzeroall" ::: "memory");
        for (long turn = 0; turn < TURNS; turn++)
            __asm__ volatile(ONE(0) ONE(1) ONE(2) ONE(3) ONE(4) ONE(5) ONE(6) ONE(7) ONE(8) ONE(9) ONE(10) ONE(11)
                                 ONE(12) ONE(13) ::: "memory");
        rate += (double)SUMS * TURNS / (omp_get_wtime() - began);
    }
    printf("%.0f\n", rate);
}
