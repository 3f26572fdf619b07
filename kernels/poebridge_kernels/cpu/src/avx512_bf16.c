/* AVX-512 with VNNI and BF16, as on Zen 4 and Cooper Lake. It rounds a bfloat16 matmul's input to bfloat16. */

#define HAS_BFLOAT16_DOT
#define STREAMS 1
#define RUN run_avx512_bf16
#include "avx512.h"
