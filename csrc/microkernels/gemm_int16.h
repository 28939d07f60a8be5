/* The U8S8 microkernel with int16 accumulation, for CPUs where no instruction sums into 32 bits.
 * Widening costs as much as multiplying, so a group of steps is first added up in 16 bits. `order`
 * starts with the panel's number of groups of each length, the longest first, and then gives the
 * step of K that each step of the reordered panel belongs to. executor/int16_groups.c finds groups
 * that cannot overflow. */
#ifndef QF_GEMM_INT16_H
#define QF_GEMM_INT16_H

#include "gemm.h"

#if INT16_SUMS

/* A group's sums are added during the next one's first step, which has no additions of its own. */
INLINE void int16_tile(const gemm_block *p, int rows, qf_int first, uintptr_t ahead,
                       qf_int ahead_step) {
  const char *a[QF_INT16_MR], *b = p->weights;
  const uint16_t *const order = p->order, *step = order + QF_INT16_STEPS;
  vi sums[QF_INT16_MR][VECTORS], narrow[QF_INT16_MR][VECTORS];
  if (p->cold_count) fetch_cold_rows(p, 1, first, rows);
  UNROLLED (r, QF_INT16_MR)
    EACH_VECTOR (v) sums[r][v] = p->to->start[v], narrow[r][v] = vi_set(0);
  UNROLLED (r, rows) a[r] = p->rows + (first + r) * p->pitch_bytes;
  /* The CPU cannot foresee reads in a panel's own order. */
  uintptr_t next_rows = (uintptr_t)a[0] + (uintptr_t)(rows * p->pitch_bytes);
  UNROLLED (kind, QF_INT16_STEPS) {
    const int length = QF_INT16_STEPS - kind;
    for (const uint16_t *end = step + order[kind] * length; step != end; step += length) {
      PREFETCH(ahead);
      __builtin_prefetch((const void *)next_rows);
      next_rows += 4 * QF_INT16_MR * length;
      UNROLLED (k, length) {
        const qf_int at = step[k];
        vi weights[VECTORS];
        EACH_VECTOR (v) weights[v] = vi_load(b + k * PANEL_BYTES + v * VECTOR_BYTES);
        UNROLLED (r, rows) {
          if (k == 0)
            EACH_VECTOR (v) sums[r][v] = vi_add_here(sums[r][v], narrow[r][v]);
          const vi x = vi_splat(a[r] + 4 * at);
          if (k == 0)
            EACH_VECTOR (v) narrow[r][v] = vs_products(x, weights[v]);
          else
            vs_add_products(narrow[r], x, weights);
        }
      }
      UNROLLED (r, rows)
        EACH_VECTOR (v) narrow[r][v] = vi_join_halves(narrow[r][v]);
      b += length * PANEL_BYTES;
      ahead += (uintptr_t)(length * ahead_step);
    }
  }
  UNROLLED (r, rows)
    EACH_VECTOR (v) sums[r][v] = vi_add(sums[r][v], narrow[r][v]);
  if (p->tokens)
    write_tokens(p->to->requantizer.epilogue, p->tokens, first, rows, sums);
  else
    end_tile(p->to, QF_U8S8, first, rows, sums);
}

OUTLINED void gemm_u8s8_int16(const gemm_block *given) {
  const gemm_block copy = local_copy(given, QF_U8S8_INT16), *p = &copy;
  const qf_int step = (int)(PANEL_BYTES * QF_INT16_MR + p->count - 1) / (int)p->count;
  uintptr_t ahead = (uintptr_t)p->weights + (uintptr_t)(p->k * PANEL_BYTES);
  qf_int row = 0;
  for (qf_int i = 0; i < p->k; i += 32) PREFETCH((uintptr_t)p->order + 2 * (p->k + 32 + i));
  for (; row + QF_INT16_MR <= p->count; row += QF_INT16_MR, ahead += (uintptr_t)(step * p->k))
    int16_tile(p, QF_INT16_MR, row, ahead, step);
  UNROLLED (rest, QF_INT16_MR)
    if (rest && rest == p->count - row)
      int16_tile(p, rest, row, ahead, min(step * rest / QF_INT16_MR + 1, PANEL_BYTES));
}

#else
#define gemm_u8s8_int16 0
#endif

#endif
