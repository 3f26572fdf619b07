/* Choosing an instruction set at run time. This file uses none of their instructions itself. */

#include "program.h"

#include <stddef.h>

typedef int Run(const Pass *);
Run run_portable, run_avx2, run_avx512, run_avx512_bf16, run_amx;

typedef struct {
    const char *name;
    Run *run;
    int is_supported;
} InstructionSet;

#ifdef EMULATES_AVX512 /* the tests build the AVX-512 kernels on SIMDe */
#define HAS_AVX512(feature) 1
#else
#define HAS_AVX512(feature) __builtin_cpu_supports("avx512" feature)
#endif

#ifdef EMULATES_AVX512
#define has_amx 1
#elif defined BUILDS_AMX
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

static int has_amx;

/* Linux lets a process use the tile registers only once it has asked. */
__attribute__((constructor)) static void ask_for_amx(void) {
    enum { BF16_TILE_INT8 = 1 << 22 | 1 << 24 | 1 << 25, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    unsigned a, b, c, d;
    has_amx = __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & BF16_TILE_INT8) == BF16_TILE_INT8 &&
              syscall(SYS_arch_prctl, (long)REQUEST_PERMISSION, (long)TILE_DATA) == 0;
}
#endif

static InstructionSet supported(int i) {
#ifdef __x86_64__
    /* Every CPU with AVX2 has F16C too. */
    const int avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const int avx512 = avx2 && HAS_AVX512("bw") && HAS_AVX512("dq") && HAS_AVX512("vl") && HAS_AVX512("vnni");
#endif
    const InstructionSet best_first[] = {
#ifdef BUILDS_AMX
        {"amx", run_amx, avx512 && HAS_AVX512("bf16") && has_amx},
#endif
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

int poebridge_interface(void) { return INTERFACE; }

const char *poebridge_instruction_set(int i) { return supported(i).name; }

int poebridge_run(int i, const Pass *pass) { return supported(i).run(pass); }
