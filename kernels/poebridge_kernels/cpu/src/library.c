/* Choosing an instruction set at run time. This file uses none of their instructions itself. */

#include "program.h"

#include <stddef.h>

int run_portable(const Pass *), run_avx2(const Pass *), run_avx512(const Pass *), run_avx512_bf16(const Pass *);

typedef struct {
    const char *name;
    int (*run)(const Pass *);
    int is_supported;
} InstructionSet;

#ifdef EMULATES_AVX512 /* the tests build the AVX-512 kernels on SIMDe */
#define HAS_AVX512(feature) 1
#else
#define HAS_AVX512(feature) __builtin_cpu_supports("avx512" feature)
#endif

static InstructionSet supported(int i) {
#ifdef __x86_64__
    /* Every CPU with AVX2 has F16C too. */
    const int avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const int avx512 = avx2 && HAS_AVX512("bw") && HAS_AVX512("dq") && HAS_AVX512("vl") && HAS_AVX512("vnni");
#endif
    const InstructionSet best_first[] = {
#ifdef __x86_64__
        {"avx512_bf16", run_avx512_bf16, avx512 && HAS_AVX512("bf16")},
        {"avx512", run_avx512, avx512},
        {"avx2", run_avx2, avx2},
#endif
        {"portable", run_portable, 1},
    };
    for (size_t k = 0; k < sizeof best_first / sizeof *best_first; k++)
        if (best_first[k].is_supported && i-- == 0) return best_first[k];
    return (InstructionSet){0};
}

const char *poebridge_instruction_set(int i) { return supported(i).name; }

int poebridge_run(int i, const Pass *pass) { return supported(i).run(pass); }
