/* This instruction set's GEMM microkernels by type: how each wants its weights, and its cost. */
#ifndef QF_TABLE_H
#define QF_TABLE_H

#include "gemm_amx.h"
#include "gemm_arm.h"
#include "gemm_int16.h"
#include "gemm_paired.h"
#include "gemm_shallow.h"
#include "gemm_spans.h"

#define MICROKERNEL(function, rows, terms, limited, cost)   \
  {                                                         \
    .run = function, .packing = {.mr = rows,                \
                                 .nr = TILE_PANELS * PANEL, \
                                 .kr = terms,               \
                                 .pair_limited = limited,   \
                                 .cycles = cost}            \
  }

/* Without `run`, the instruction set has no such microkernel. */
static const struct {
  void (*run)(const gemm_block *);
  qf_packing packing;
} microkernels[QF_GEMM_TYPE_COUNT] = {
#ifdef MATRIX_TILES /* At half the instruction's peak rate. */
    [QF_U8S8] = MICROKERNEL(gemm_u8s8_tiles, TILE_LINES, 4, 0, U8S8_CYCLES / 4),
#else
    [QF_U8S8] = MICROKERNEL(gemm_u8s8, MR, 4, PAIR_LIMITED, U8S8_CYCLES),
#endif
    [QF_U8S8_INT16] = MICROKERNEL(gemm_u8s8_int16, QF_INT16_MR, 4, 1, U8S8_CYCLES),
    [QF_U8S8_SPANS] = MICROKERNEL(gemm_u8s8_spans, QF_SPAN_MR, 4, 1, U8S8_CYCLES),
    [QF_U8S8_SHALLOW] = MICROKERNEL(gemm_u8s8_shallow, QF_SPAN_MR, 4, 1, U8S8_CYCLES),
    [QF_S16] = MICROKERNEL(gemm_s16, MR, 2, 0, S16_CYCLES),
    [QF_S16_PAIRED] = MICROKERNEL(gemm_s16_paired, PAIRED_MR, 2, 0, PAIRED_CYCLES),
    [QF_F32] = MICROKERNEL(gemm_f32, MR, 1, 0, F32_CYCLES),
    [QF_U8S8_LANES] = MICROKERNEL(gemm_u8s8_lanes, INTERLEAVED_MR, 4, PAIR_LIMITED, U8S8_CYCLES),
    [QF_U8S8_MATRIX] = MICROKERNEL(gemm_u8s8_matrix, INTERLEAVED_MR, 4, 0, U8S8_CYCLES / 2),
};

#undef MICROKERNEL

INLINE double gemm_cycles(qf_int type, double multiply_adds) {
  const qf_packing *packing = &microkernels[type].packing;
  return multiply_adds / (packing->kr * LANES) * packing->cycles;
}

#endif
