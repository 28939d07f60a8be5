/* AVX-512's vector layer, with Intel's matrix tiles for the products of gemm_amx.h. */
#include "avx512.h"

#define MATRIX_TILES
#undef FEATURES
#define FEATURES (QF_CPU_AVX2 | QF_CPU_AVX512_VNNI | QF_CPU_AMX)
