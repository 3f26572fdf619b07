/* AVX-512 with VNNI, as on Cascade Lake and Ice Lake. */

#ifndef FEATURES
#define FEATURES "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni"
#endif
#define STREAMS 1
#define RUN run_avx512
#include "avx512.h"
