/* AVX-512 with VNNI, as on Cascade Lake and Ice Lake. */

#define STREAMS 1
#define RUN run_avx512
#include "avx512.h"
