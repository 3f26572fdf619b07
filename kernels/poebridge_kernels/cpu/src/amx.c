/* AVX-512 and AMX, as on Sapphire Rapids. AMX has eight tile registers, each of up to 16 rows of 64 bytes.
 *
 * Its primitives are macros, since a tile's number is part of the instruction. They are assembly, since GCC's
 * intrinsics do not tell it which memory they read.
 */

#include "program.h"

#ifdef BUILDS_AMX
#ifndef EMULATES_AVX512
#define AMX(instruction, ...) __asm__ volatile(instruction : : __VA_ARGS__ : "memory")
#define amx_configure(shapes) AMX("ldtilecfg (%0)", "r"(shapes))
#define amx_release() AMX("tilerelease", )
#define amx_zero(tile) AMX("tilezero %%tmm" #tile, )
#define amx_load(tile, p, stride) AMX("tileloadd (%0,%1), %%tmm" #tile, "r"(p), "r"((int64_t)(stride)))
#define amx_store(tile, p, stride) AMX("tilestored %%tmm" #tile ", (%0,%1)", "r"(p), "r"((int64_t)(stride)))
/* sums += a @ b, where each element of a and b is four bytes, and stands for the dot product of its parts. */
#define amx_dot(instruction, sums, a, b) AMX(#instruction " %%tmm" #b ", %%tmm" #a ", %%tmm" #sums, )
#endif

#define HAS_BFLOAT16_DOT
#define HAS_AMX
#define STREAMS 4
#define RUN run_amx
#include "avx512.h"
#endif
