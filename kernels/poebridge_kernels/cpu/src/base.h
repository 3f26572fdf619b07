/* What the file of an instruction set includes first, after it has defined LANES.
 *
 * The kernels are written once, on the compiler's vector types. Each instruction set's file defines these few
 * primitives and tile sizes, and then includes `run.h`:
 *
 *   fused(a, b, c)           a * b + c, always rounded in the same way
 *   masked(bits, mask)       bits & *mask
 *   broadcast(word)          *word in every lane
 *   widen_float16(p)         LANES float16 values, as float32
 *   widen_bfloat16(p)        the same for bfloat16
 *   sum_four(a, b, c, d)     the sum of each one's lanes, all four in the same order
 *   dot_shorts(sums, w, x)   adds to each lane the dot product of its two int16
 *   dot_bytes(sums, w, x)    the same for four bytes: w's from 0 to 63, x's signed. Each half of a lane keeps the sum
 *                            of its two bytes, which may wrap around, but must end as an int16
 *   settle_bytes(sums)       turns those sums into int32
 *   DOTS_WHOLE_BYTES         whether w's bytes may go up to 255, and the sums are int32 throughout
 *   dot_bfloat16(sums, w, x) only with HAS_BFLOAT16_DOT: adds each lane's dot product of two bfloat16.
 *                            That also needs the shuffles and loads that follow it in `avx512.h`
 *   amx_*                    only with HAS_AMX: see `amx.c`
 *   TALL_TOKENS              the most tokens with which a float tile of four rows fits in the registers
 *   INT_TOKENS               the most tokens in an integer tile
 *   MULTIPLY_INTS            the name of its integer tiles, which with BORROWS_INT_TILES another file compiles
 *   STREAMS                  a guess at the best `Fetching.streams`
 */
#pragma once

#include <math.h>
#include <omp.h>
#include <sched.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include "program.h"

#define INLINE static inline __attribute__((always_inline))
#define OUTLINE static __attribute__((noinline))
#ifdef EMULATES_AVX512 /* unrolled, emulated tiles would take many minutes to compile */
#define UNROLLED
#else
#define UNROLLED _Pragma("GCC unroll 32")
#endif
#define ROLLED _Pragma("GCC unroll 1")

/* Tells the core that this thread only spins. */
#ifdef __x86_64__
#define relax() __asm__ volatile("pause")
#else
#define relax() ((void)0)
#endif

/* From BEGIN_TARGET to END_TARGET, the compiler may use these features. So one build holds every set. */
#define PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define BEGIN_TARGET(features) PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) PRAGMA(GCC push_options) PRAGMA(GCC target(features))
#define END_TARGET PRAGMA(GCC pop_options)
#endif

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(4 * LANES)));
typedef float four_floats __attribute__((vector_size(16)));
